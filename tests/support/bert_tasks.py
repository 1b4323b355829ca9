"""Tiny jobs for BERT's three tasks, and what transformers makes of them, one text at a time."""

from string import ascii_lowercase

import torch
import transformers
from torch.nn import functional

from tests.support import reference
from tests.support.runs import write_jsonl

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*SPECIAL, *ascii_lowercase, *(f"##{letter}" for letter in ascii_lowercase), "the", "cat", "dog", ".", "?"]
MAX_LENGTH = 24
OFF = {"train": False}

TEXTS = [
    {"text": "the cat"},
    {"text": "Is the dog at home?", "text_pair": "no"},
    {"text": "not counted", **OFF},
    {"text": "a"},
    {"text": "this one is far too long to fit", "text_pair": "and so is its partner, by far"},
    {"text": "dog", "text_pair": "the cat and the dog."},
    {"text": "cat cat cat dog"},
]


def wordpiece_tokenizer():
    return transformers.BertTokenizer(vocab={token: number for number, token in enumerate(VOCABULARY)})


class BertJob(reference.Oracle):
    """Seven samples, of which one is fully masked and one is truncated."""

    config = {}  # noqa: RUF012
    settings = ()

    def __init__(self, folder):
        self.source = folder / "model"
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = transformers.BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=40, **sizes, **self.config)
        reference.randomised(self.model_class(config)).save_pretrained(self.source)
        wordpiece_tokenizer().save_pretrained(self.source)
        self.path = write_jsonl(folder / "rows.jsonl", self.rows)

    @property
    def overrides(self):
        files = [f"model.data.{split}_ds.file_names=[{self.path}]" for split in ("train", "validation")]
        return [
            *(f"model.restore_from_path={self.source}", "model.hidden_dropout=0", "model.attention_dropout=0"),
            *(*files, "model.data.train_ds.shuffle=false", f"model.data.train_ds.max_seq_length={MAX_LENGTH}"),
            *("model.global_batch_size=7", "model.micro_batch_size=2", *self.settings),
        ]

    @property
    def valid_rows(self):
        return [row for row in self.rows if row.get("train", True)]

    def load(self):
        return reference.load(self.source, self.model_class)

    def encode(self, *texts, **options):
        return wordpiece_tokenizer()(*texts, truncation=True, max_length=MAX_LENGTH, return_tensors="pt", **options)

    def expected_step(self, dtype=torch.float64):
        model = self.load().to(dtype)
        return reference.Expected.of(self.loss(model), model, self.source, self.recipe)


class Classify(BertJob):
    recipe, model_class = "bert_classify", transformers.BertForSequenceClassification
    config = {"id2label": {0: "pet", 1: "none", 2: "both"}}  # noqa: RUF012
    labels = ("pet", "pet", "both", "none", "none", "both", "both")

    @property
    def rows(self):
        return [{**texts, "label": label} for texts, label in zip(TEXTS, self.labels, strict=True)]

    def target(self, label):
        return torch.tensor([list(self.config["id2label"].values()).index(label)])

    def outputs(self, model):
        inputs = [self.encode(row["text"], row.get("text_pair")) for row in self.valid_rows]
        return [
            model(**each, labels=self.target(row["label"])) for each, row in zip(inputs, self.valid_rows, strict=True)
        ]

    def loss(self, model):
        return torch.stack([output.loss for output in self.outputs(model)]).mean()


class MultiLabel(Classify):
    config = Classify.config | {"problem_type": "multi_label_classification"}
    labels = (["pet"], [], ["both"], ["none", "pet"], ["both"], ["pet", "none", "both"], ["none"])

    def target(self, label):
        return torch.tensor([[name in label for name in self.config["id2label"].values()]]).double()


class Regress(Classify):
    config = {"num_labels": 1}  # noqa: RUF012
    labels = (0.5, -1.25, 3.0, 2.0, 0.0, 4.5, 1.0)

    def target(self, label):
        return torch.tensor([label]).double()


class Rerank(Regress):
    labels = (1, 0, 1, 1, 0, 0, 1)

    def loss(self, model):
        logits = torch.cat([output.logits[0] for output in self.outputs(model)])
        wanted = torch.tensor([row["label"] for row in self.valid_rows]).double()
        return functional.binary_cross_entropy_with_logits(logits, wanted)


class Tag(BertJob):
    recipe, model_class = "bert_tag", transformers.BertForTokenClassification
    config = {"id2label": {0: "O", 1: "B-PET", 2: "I-PET", 3: "B-PLACE"}}  # noqa: RUF012
    sentences = (
        "the/B-PET cat/I-PET",
        "Rex/B-PET went/O home/B-PLACE ./O",
        "not/O counted/O",
        "a/O",
        "this/O sentence/O about/O Tom/B-PET is/O cut/O off/O in/O Rome/B-PLACE",
        "dog/B-PET dog/B-PET the/B-PET dog/I-PET",
        "who?/O",
    )

    @property
    def rows(self):
        columns = [zip(*(word.split("/") for word in sentence.split()), strict=True) for sentence in self.sentences]
        return [
            {"tokens": words, "ner_tags": tags, **(OFF if i == 2 else {})} for i, (words, tags) in enumerate(columns)
        ]

    def outputs(self, model):
        """Give each sentence's logits at its words' first pieces, and the labels. A long one is read in parts."""
        names = list(self.config["id2label"].values())
        for row in self.valid_rows:
            parts = [[]]
            for word in row["tokens"]:
                if len(wordpiece_tokenizer()([*parts[-1], word], is_split_into_words=True).input_ids) > MAX_LENGTH:
                    parts.append([])
                parts[-1].append(word)
            logits = []
            for part in parts:
                inputs = self.encode(part, is_split_into_words=True)
                logits.append(model(**inputs).logits[0, [inputs.word_ids().index(i) for i in range(len(part))]])
            yield torch.cat(logits), torch.tensor([names.index(tag) for tag in row["ner_tags"]])

    def loss(self, model):
        return torch.stack([functional.cross_entropy(*each) for each in self.outputs(model)]).mean()


class Embed(BertJob):
    recipe, model_class = "bert_embed", transformers.BertModel
    rows = (
        {"query": "the cat", "pos_doc": "a pet that purrs"},
        {"query": "dog?", "pos_doc": "it barks", "neg_doc": ["it purrs", "the cat."]},
        {"query": "not counted", "pos_doc": "nor this", **OFF},
        {"anchor": "a", "positive": "b", "negative": "c"},
        {"query": "long", "pos_doc": "this document is far too long to fit in", "neg_doc": ["It barks", "the cat"]},
        {"query": "the cat", "pos_doc": "it purrs"},
        {"query": "home", "pos_doc": "it barks", "neg_doc": []},
    )
    pooling = "mean"
    prompts = ("", "")
    scale = 7

    @property
    def settings(self):
        return [f"model.pooling={self.pooling}", f"model.similarity_scale={self.scale}"]

    def texts(self):
        """The queries, their documents, and all negatives."""
        queries, positives, *negatives = zip(*([*row.values(), []][:3] for row in self.valid_rows), strict=True)
        return (
            queries,
            positives,
            [text for each in negatives[0] for text in ([each] if isinstance(each, str) else each)],
        )

    def embed(self, model, texts, prompt=""):
        pool = {"mean": lambda h: h.mean(0), "cls": lambda h: h[0], "max": lambda h: h.amax(0)}[self.pooling]
        start = len(wordpiece_tokenizer().encode(prompt)) - 1 if prompt else 0
        return torch.stack([pool(model(**self.encode(prompt + text)).last_hidden_state[0, start:]) for text in texts])

    def similarity(self, query, documents):
        return functional.cosine_similarity(query[None], documents)

    def is_wrong(self, query, document):
        """The tokenizer is uncased."""
        queries, positives, _ = self.texts()
        is_own_text = self.prompts[0] + query == self.prompts[1] + document
        return (query, document.lower()) not in zip(queries, positives, strict=True) and not is_own_text

    def loss(self, model):
        queries, positives, negatives = self.texts()
        documents = [*positives, *negatives]
        vectors = self.embed(model, documents, self.prompts[1])
        losses = []
        for own, (query, vector) in enumerate(zip(queries, self.embed(model, queries, self.prompts[0]), strict=True)):
            wrong = [number for number, document in enumerate(documents) if self.is_wrong(query, document)]
            losses.append(-(self.scale * self.similarity(vector, vectors[[own, *wrong]])).log_softmax(0)[0])
        return torch.stack(losses).mean()


class EmbedByFirst(Embed):
    pooling = "cls"


class EmbedByMax(Embed):
    pooling = "max"


class EmbedWithPrompts(Embed):
    """The prompts are read but not pooled, and the vectors keep their lengths."""

    prompts = ("q? ", "the doc. ")
    settings = (
        *('model.prompts.query="q? "', 'model.prompts.passage="the doc. "', "model.include_prompt=false"),
        *("model.similarity_fn_name=dot", "model.normalize_embeddings=false"),
    )
    scale = 1

    def similarity(self, query, documents):
        return documents @ query


class EmbedByDistance(Embed):
    settings = ("model.similarity_fn_name=euclidean",)
    scale = 20

    def similarity(self, query, documents):
        return -(functional.normalize(documents) - query / query.norm()).norm(dim=1)


_EMBEDDERS = (Embed, EmbedByFirst, EmbedByMax, EmbedWithPrompts, EmbedByDistance)
JOBS = {job.__name__: job for job in (Classify, MultiLabel, Regress, Rerank, Tag, *_EMBEDDERS)}
