"""BERT's tiny jobs on a DistilBERT, an MPNet and a ModernBERT, each with every unusual setting."""

import copy

import torch
import transformers
from torch.nn import functional

from isotron.data.corpus.indexed import write_corpus
from tests.support import bert_tasks, reference
from tests.support.runs import bare_model, write_jsonl

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
_MODERN = {**_SIZES, "pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
_ROPES = {"full_attention": 500.0, "sliding_attention": 20.0}
CONFIGS = {
    "distilbert": transformers.DistilBertConfig(
        dim=32, hidden_dim=48, n_layers=4, n_heads=4, activation="gelu_new", sinusoidal_pos_embds=True
    ),
    "mpnet": transformers.MPNetConfig(**_SIZES, hidden_act="silu", layer_norm_eps=1e-3, tie_word_embeddings=False),
    # The published shape, in transformers 4's spelling.
    "modernbert": transformers.ModernBertConfig(
        **_MODERN, local_attention=6, global_rope_theta=500.0, local_rope_theta=20.0, classifier_pooling="mean"
    ),
    # The opposite of each bias flag, and a window in the last layer.
    "modernbert-unusual": transformers.ModernBertConfig(
        **_MODERN,
        attention_bias=True,
        norm_bias=True,
        classifier_bias=True,
        decoder_bias=False,
        hidden_activation="silu",
        classifier_activation="relu2",
        norm_eps=1e-3,
        local_attention=5,
        layer_types=["full_attention", "sliding_attention"] * 2,
        rope_parameters={kind: {"rope_type": "default", "rope_theta": base} for kind, base in _ROPES.items()},
    ),
    "modernbert-untied": transformers.ModernBertConfig(
        **_MODERN, mlp_bias=True, tie_word_embeddings=False, global_attn_every_n_layers=1
    ),
}
AUTO_CLASSES = {
    "Model": transformers.AutoModel,
    "ForMaskedLM": transformers.AutoModelForMaskedLM,
    "ForSequenceClassification": transformers.AutoModelForSequenceClassification,
    "ForTokenClassification": transformers.AutoModelForTokenClassification,
}


def tokenizer_of(name):
    if name != "mpnet":
        return bert_tasks.wordpiece_tokenizer()
    tokens = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>", *bert_tasks.VOCABULARY[len(bert_tasks.SPECIAL) :]]
    return transformers.MPNetTokenizer(vocab={token: number for number, token in enumerate(tokens)})


def save(name, ending, folder="model", **changes):
    """Save a random model whose class name has that ending, and return it in double precision."""
    config = copy.deepcopy(CONFIGS[name])
    config.update({"vocab_size": len(bert_tasks.VOCABULARY), "max_position_embeddings": 160, **changes})
    model = reference.randomised(AUTO_CLASSES[ending].from_config(config))
    model.save_pretrained(folder)
    tokenizer_of(name).save_pretrained(folder)
    return model.double().eval()


class _OfFamily(bert_tasks.BertJob):
    def __init__(self, name, folder):
        self.name, self.source, self.model_class = name, folder / "model", AUTO_CLASSES[self.ending]
        save(name, self.ending, self.source, **self.config)
        self.path = write_jsonl(folder / "rows.jsonl", self.rows)

    def encode(self, *texts, **options):
        options |= {"return_token_type_ids": False, "return_tensors": "pt"}
        return tokenizer_of(self.name)(*texts, truncation=True, max_length=bert_tasks.MAX_LENGTH, **options)


class Classify(_OfFamily, bert_tasks.Classify):
    ending = "ForSequenceClassification"


class Tag(_OfFamily, bert_tasks.Tag):
    ending = "ForTokenClassification"


class Embed(_OfFamily, bert_tasks.Embed):
    ending = "Model"


class Pretrain(_OfFamily):
    recipe, ending, rows = "bert_pretrain", "ForMaskedLM", ()
    documents = (
        ["the cat.", "a dog?"],
        ["a b c d e f g h i j k", "l m n o p", "and so on"],
        ["up", "down."],
        ["dog cat"],
    )

    def __init__(self, name, folder):
        super().__init__(name, folder)
        with write_corpus(prefix := str(folder / "corpus"), len(bert_tasks.VOCABULARY)) as corpus:
            for sentences in self.documents:
                corpus.add(tokenizer_of(name)(sentences, add_special_tokens=False).input_ids)
        self.prefix = prefix

    @property
    def overrides(self):
        return [
            *(f"model.restore_from_path={self.source}", "model.hidden_dropout=0", "model.attention_dropout=0"),
            f"model.data.data_prefix={{train:{self.prefix},validation:{self.prefix}}}",
            *("model.data.seq_length=40", "model.data.short_seq_prob=0", "model.data.masked_lm_prob=0.4"),
            *(f"model.global_batch_size={len(self.documents)}", "model.micro_batch_size=2"),
        ]

    def loss(self, model):
        """The masks are random, so the samples are Isotron's."""
        (samples,) = bare_model(self.recipe, *self.overrides)._spec.load_split("train").datasets
        assert len(samples) == len(self.documents)
        losses = []
        for sample in (samples.sample(i, 0) for i in range(len(samples))):
            labels = torch.tensor(sample.labels["lm"])
            logits = model(torch.tensor(sample.tokens)[None]).logits[0]
            losses.append(functional.cross_entropy(logits, labels, reduction="none")[labels >= 0])
        return reference.reduce(losses)


JOBS = {job.__name__: job for job in (Classify, Tag, Embed, Pretrain)}
