"""Trains a BERT to give each word a tag. Only a word's first piece is supervised."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotron.configs.architecture import BertHead
from isotron.configs.bert_tasks import TagOptions, TextData
from isotron.configs.data import Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.records.encoding import Encoded
from isotron.data.records.labels import LabelIndex, as_label, as_list, is_whole_number
from isotron.data.records.record import BadRecordError, Record, as_text
from isotron.data.records.texts import TextEncoder, field_among, is_supervised
from isotron.data.samples import NO_LABEL, Sample
from isotron.data.text.piece import Piece
from isotron.tasks.labelled_task import LabelledTask

TAG = "tag"
_WORD_FIELDS = ("tokens", "words")
_TAG_FIELDS = ("tags", "ner_tags", "labels", "ner")
_ENTITY_TAG = re.compile(r"[OBI]|[BIESLU]-.+")
_AS_BIO = {"S": "B", "U": "B", "E": "I", "L": "I"}
"""BIOES and BILOU mark the same entities as BIO does."""


class TagEncoder(TextEncoder):
    field_names = (*_WORD_FIELDS, *_TAG_FIELDS)

    def __init__(self, data: TextData, split: Split, context: DataContext, configured: Sequence[str] | None) -> None:
        super().__init__(data, split, context, configured)
        self._index = LabelIndex(self.head.labels, configured)

    def sequences(self, record: Record) -> list[list[Piece]]:
        name = field_among(record, self.data.text_key, _WORD_FIELDS)
        return [word_pieces(as_list(record.require(name, "bert_tag")), f"the field {name!r}")]

    def kept_fields(self, record: Record) -> dict[str, Any]:
        tags = TagTask.read_label(record, self.label_key)
        return super().kept_fields(record) | {"tags": [self._index.output_of(tag, record) for tag in tags]}

    def _fit(self, origin: str, sequences: list[list[Piece]], fields: Mapping[str, Any]) -> Encoded:
        (words,) = sequences
        if len(words) != len(fields["tags"]):
            raise BadRecordError(f"it has {len(words)} tokens and {len(fields['tags'])} tags.")
        pieces = [self.word_ids(word) for word in words]
        whole = [token for ids in pieces for token in ids]
        (kept,), excess = self.truncated([Piece(ids=whole)])
        skipped = excess if self.truncation.truncation_method == "left" else 0
        starts = np.cumsum([0, *map(len, pieces[:-1])]) - skipped
        is_kept = (starts >= 0) & (starts < len(kept)) & is_supervised(words)

        frame = self.frames[1]
        ids = np.array(frame.around([kept]), np.int32)
        is_first = np.zeros(len(ids), bool)
        is_first[starts[is_kept] + frame.start] = True
        tags = np.array(fields["tags"])[is_kept].tolist()
        return Encoded(origin, [ids], [is_first], excess, {**fields, "tags": tags})

    def word_ids(self, word: Piece) -> Sequence[int]:
        """A word of which the tokenizer keeps nothing still needs a position for its tag."""
        return word.ids or [self.tokenizer.backend.unk_token_id or 0]

    def sample(self, row: Encoded) -> Sample:
        labels = np.full(len(row.ids[0]), NO_LABEL)
        labels[row.supervised[0]] = row.fields["tags"]
        return Sample(origin=row.origin, tokens=row.ids[0].astype(np.int64), labels={TAG: labels})

    def label_text(self, row: Encoded) -> str:
        return " ".join(self.head.labels[tag] for tag in row.fields["tags"])


def word_pieces(words: Any, what: str) -> list[Piece]:
    """Each word gets a space before it, which is how a byte-level tokenizer knows where one starts."""
    if not isinstance(words, list):
        raise BadRecordError(f"{what} should be a list of words.")
    texts = [as_text(word, f"a word in {what}") for word in words]
    if not "".join(texts).strip():
        raise BadRecordError(f"{what} is empty.")
    return [Piece(f" {text}", supervised=True, is_input=True) for text in texts]


class TagTask(LabelledTask):
    name = "tag"
    options_class = TagOptions
    main_metrics = ("accuracy", "f1")

    @staticmethod
    def read_label(record: Record, key: str | None) -> list[str]:
        name = field_among(record, key, _TAG_FIELDS)
        tags = as_label(record.require(name, "bert_tag"), f"a tag in the field {name!r}")
        if not isinstance(tags, list):
            raise BadRecordError(f"the field {name!r} should be a list, with a tag for each word.")
        if str(NO_LABEL) in tags:
            raise BadRecordError(f"the field {name!r} has {NO_LABEL}. Give whole words, and a tag for each.")
        return tags

    def choose_head(self) -> BertHead:
        labels = self.known_labels or tuple(sorted(self.labels_in_data(), key=lambda tag: tag != "O"))
        return replace(self.kept_head, labels=labels)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.data.text_pair_key:
            yield "model.data.text_pair_key is not for bert_tag, which reads one list of words."

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if all(is_whole_number(tag.removeprefix("LABEL_")) for tag in self.chosen_head.labels):
            yield "The tags are numbers, so F1 is by word. For entity F1, give their names in model.labels."

    def encoder(self, data: TextData, split: Split, context: DataContext) -> TagEncoder:
        return TagEncoder(data, split, context, self.options.labels)

    def built_in_records(self, split: Split) -> Iterable[Record]:
        return builtin.entities(split)

    def scores(self, outputs: list[Tensor]) -> dict[str, float]:
        """Entities count as in CoNLL: only with their exact span and type. Other tags get a macro F1 by word."""
        from seqscore.scoring import score_label_sequences
        from torchmetrics.functional.classification import multiclass_f1_score

        labels = self.chosen_head.labels
        predicted, wanted = torch.cat(outputs).unbind(1)
        accuracy = float((predicted == wanted).double().mean())
        if not all(map(_ENTITY_TAG.fullmatch, labels)):
            return {"accuracy": accuracy, "f1": float(multiclass_f1_score(predicted, wanted, len(labels), "macro"))}
        names = [_AS_BIO.get(label[0], label[0]) + label[1:] for label in labels]
        names = [f"{name}-ENTITY" if name in ("B", "I") else name for name in names]
        sentences = [[[names[tag] for tag in rows[:, side].tolist()] for rows in outputs] for side in (0, 1)]
        entities, _ = score_label_sequences(sentences[0], sentences[1], "BIO", repair="conlleval")
        return {"accuracy": accuracy, "f1": entities.f1, "precision": entities.precision, "recall": entities.recall}
