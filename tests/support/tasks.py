"""A tiny task for each model, with uneven and fully masked samples, and what transformers makes of it."""

import json
from functools import cached_property

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.functional import cross_entropy

from isotron.data.corpus.indexed import write_corpus
from isotron.data.text.tokenizer import byte_tokenizer, with_special_tokens
from tests.support import reference
from tests.support.runs import UNEVEN_ROWS, bare_model, on_rows, write_jsonl

EOS = 257
_STACK = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}


class Task(reference.Oracle):
    """Seven samples, of which the first six have at least one that is fully masked."""

    def __init__(self, folder):
        self.folder, self.source = folder, folder / "model"
        folder.mkdir(parents=True, exist_ok=True)
        self.save()

    @property
    def overrides(self):
        exact = ["model.hidden_dropout=0", "model.attention_dropout=0", "model.make_vocab_size_divisible_by=1"]
        return [f"model.restore_from_path={self.source}", *exact, *self.data, "model.global_batch_size=7"]

    def load(self):
        return reference.load(self.source, self.model_class)

    def losses(self, model, split):
        """Return each sample's token losses, for each term of the loss."""
        raise NotImplementedError

    def expected_step(self, dtype=torch.float64):
        model = self.load().to(dtype)
        loss = sum(map(reference.reduce, self.losses(model, "train")))
        return reference.Expected.of(loss, model, self.source, self.recipe)

    @torch.no_grad()
    def expected_validation(self, count):
        terms = [losses[:count] for losses in self.losses(self.load(), "validation")]
        valid = sum(len(each) > 0 for each in terms[0])
        assert 0 < valid < count
        return {
            "val_loss": sum(map(reference.reduce, terms)).item(),
            "val_token_loss": reference.reduce(terms[0], "per_token").item(),
            "val_samples": valid,
            "val_tokens": sum(map(len, terms[0])),
            "val_masked_samples": count - valid,
            "val_dropped_samples": 7 - count,
        }

    def _save(self, model, std=0.15, sentinels=0, **special_tokens):
        reference.randomised(model, std).save_pretrained(self.source)
        with_special_tokens(byte_tokenizer(), special_tokens, sentinels).backend.save_pretrained(self.source)


class GPT(Task):
    recipe, model_class = "gpt_sft", transformers.LlamaForCausalLM

    def save(self):
        reference.save_tiny_model("llama", self.source)
        self.data = on_rows(write_jsonl(self.folder / "rows.jsonl", UNEVEN_ROWS))

    def losses(self, model, split):
        return [reference.answer_losses(model, self.source, UNEVEN_ROWS)]


class T5(Task):
    recipe, model_class = "t5_sft", transformers.T5ForConditionalGeneration
    options = {}  # noqa: RUF012
    sentinels = 0

    def save(self):
        sizes = {"d_model": 32, "d_kv": 4, "d_ff": 48, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 3}
        buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
        tokens = {
            "vocab_size": 259 + self.sentinels,
            "eos_token_id": EOS,
            "pad_token_id": 258,
            "decoder_start_token_id": 258,
        }
        model = self.model_class(transformers.T5Config(**sizes, **buckets, **tokens, **self.options))
        if self.options:
            model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
        self._save(model, std=0.1, sentinels=self.sentinels, pad_token="<pad>")
        self.data = on_rows(write_jsonl(self.folder / "rows.jsonl", UNEVEN_ROWS))

    def losses(self, model, split):
        encode, losses = byte_tokenizer().text_to_ids, []
        for row in UNEVEN_ROWS:
            source, target = torch.tensor([[*encode(row["input"]), EOS]]), torch.tensor([encode(row["output"])])
            logits = model(source, labels=target).logits[0] if row["output"] else torch.zeros(0, 1)
            losses.append(cross_entropy(logits, target[0].long(), reduction="none"))
        return [losses]


class FlanT5(T5):
    options = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}  # noqa: RUF012


class Bert(Task):
    recipe, model_class = "bert_pretrain", transformers.BertForPreTraining
    documents = (
        ["One two.", " Three."],
        ["<|eos|>", "<|eos|>"],  # Nothing to mask, but an order to tell.
        ["A single sentence has no order."],
        ["a b c d e f g h i j k l m n", " o p q r s t u v w x y z", " and so on"],
        ["?", "!"],
        ["It rained all day.", " So we read."],
        ["Up.", " Down."],
    )

    def save(self):
        config = transformers.BertConfig(vocab_size=261, max_position_embeddings=80, pad_token_id=None, **_STACK)
        self._save(self.model_class(config), cls_token="[CLS]", sep_token="[SEP]", mask_token="[MASK]")
        with write_corpus(prefix := str(self.folder / "corpus"), 261) as corpus:
            for sentences in self.documents:
                corpus.add(byte_tokenizer().texts_to_ids(sentences))
        self.data = [f"model.data.data_prefix={{train:{prefix},validation:{prefix}}}", "model.data.seq_length=80"]
        self.data += ["model.data.short_seq_prob=0", "model.data.masked_lm_prob=0.4"]
        self.data += ["model.bert_binary_head=true", "model.data.whole_word_masking=true"]

    def losses(self, model, split):
        """The masks are random, so the samples are Isotron's. Their own tests are elsewhere."""
        (samples,) = bare_model(self.recipe, *self.overrides)._spec.load_split(split).datasets
        assert len(samples) == 7
        words, orders = [], []
        for sample in (samples.sample(i, 0 if split == "train" else None) for i in range(7)):
            output = model(torch.tensor(sample.tokens)[None], token_type_ids=torch.tensor(sample.token_types)[None])
            for losses, logits, labels in (
                (words, output.prediction_logits[0], torch.tensor(sample.labels["lm"])),
                (orders, output.seq_relationship_logits, torch.tensor(sample.labels["sop"][:1])),
            ):
                losses.append(cross_entropy(logits, labels, reduction="none")[labels >= 0])
        return [words, orders]


class Neva(Task):
    recipe, model_class = "neva_sft", transformers.LlavaForConditionalGeneration
    tower, strategy, image_length = "clip_vision_model", "default", 4
    chats = (
        (["0.png"], ["<image>\nWhat?", "A cat."]),
        (["1.png"], ["<image> has no answer"]),
        ([], ["No picture.", "Then I see nothing at all."]),
        ([], ["Nor here.", "Fine."]),
        (["2.png", "0.png"], ["<image> or <image>?", "Both.", "Why?", "Because."]),
        ([], ["Unanswered."]),
        (["1.png"], ["Hello.", "Hi.", "Look: <image>", "!"]),
    )
    system = (
        "A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions. "
    )

    def save(self):
        config = transformers.LlavaConfig(
            vision_config={
                **_STACK,
                "model_type": self.tower,
                "num_hidden_layers": 2,
                "image_size": 16,
                "patch_size": 8,
            },
            text_config={
                **_STACK,
                "model_type": "llama",
                "vocab_size": 259,
                "num_key_value_heads": 2,
                "eos_token_id": EOS,
            },
            image_token_index=258,
            vision_feature_select_strategy=self.strategy,
        )
        self._save(self.model_class(config))
        self.processor.save_pretrained(self.source)
        for i in range(3):
            pixels = np.random.RandomState(i).randint(256, size=(20 + 5 * i, 30, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(self.folder / f"{i}.png")
        records = [
            {"conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(turns)]}
            | ({"image": images if len(images) > 1 else images[0]} if images else {})
            for images, turns in self.chats
        ]
        (path := self.folder / "chats.json").write_text(json.dumps(records, indent=1))
        self.data = [f"model.data.data_path={path}", f"model.data.validation_data_path={path}"]
        self.data += ["model.data.shuffle=false", "model.mm_cfg.vision_encoder.freeze=false"]

    @cached_property
    def processor(self):
        return transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})

    def inputs(self, images, turns):
        """transformers' arguments, and which tokens are the assistant's."""
        encode = byte_tokenizer().text_to_ids
        ids = encode(self.system)
        supervised = [False] * len(ids)
        for i, text in enumerate(turns):
            first, *rest = (" ASSISTANT: " if i % 2 else f"USER: {text}").split("<image>")
            prompt = [*encode(first), *(token for part in rest for token in [258] * self.image_length + encode(part))]
            answer = [*encode(text), EOS] if i % 2 else []
            ids += prompt + answer
            supervised += [False] * len(prompt) + [True] * len(answer)
        pictures = [Image.open(self.folder / name) for name in images]
        pixels = self.processor(pictures, return_tensors="pt")["pixel_values"] if images else None
        return {"input_ids": torch.tensor([ids]), "pixel_values": pixels}, torch.tensor(supervised)

    def losses(self, model, split):
        losses = []
        for inputs, supervised in (self.inputs(*chat) for chat in self.chats):
            each = cross_entropy(model(**inputs).logits[0, :-1], inputs["input_ids"][0, 1:], reduction="none")
            losses.append(each[supervised[1:]])
        return [losses]


class SiglipNeva(Neva):
    tower, strategy = "siglip_vision_model", "full"

    @cached_property
    def processor(self):
        return transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16}, image_mean=[0.3, 0.4, 0.5])


TASKS = {"gpt": GPT, "bert": Bert, "t5": T5, "flan-t5": FlanT5, "neva": Neva, "siglip-neva": SiglipNeva}
