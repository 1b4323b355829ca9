"""A whole task in one file, as the manual's example: it sorts each record's `text` into the class in its `label`."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from isotron.data.records.encoding import Formatter
from isotron.data.records.record import BadRecordError
from isotron.data.samples import NO_LABEL, Sample
from isotron.data.text.piece import Piece
from isotron.losses import CrossEntropy
from isotron.nn.heads import Head, Scores
from isotron.tasks.sft import FineTuningTask


@dataclass
class Classification(CrossEntropy):
    classes: int


class ClassHead(Head):
    name = "class_head"

    def __init__(self, architecture):
        super().__init__(architecture)
        self.weight = nn.Parameter(torch.empty(architecture.head["classes"], architecture.hidden_size))

    def forward(self, hidden):
        return nn.functional.linear(hidden.float(), self.weight.float())

    def score(self, hidden, targets):
        logits = self(hidden)
        log_probs = logits.log_softmax(1).gather(1, targets.labels[:, None])[:, 0]
        return Scores(log_probs, logits.argmax(1) == targets.labels)


class ClassFormatter(Formatter):
    field_names = ("text", "label")

    def __init__(self, files, context):
        self.classes = context.architecture.head["classes"]
        super().__init__(context, context.length_limit(files.max_seq_length, "max_seq_length"), files, [], self.classes)

    def sequences(self, record):
        return [[Piece(record.text("text", "classification"), trimmable=True)]]

    def kept_fields(self, record):
        label = record.text("label", "classification")
        if label not in map(str, range(self.classes)):
            raise BadRecordError(f"its label is {label}, but there are {self.classes} classes.")
        return {"label": int(label)}

    def sample(self, row):
        (ids,) = row.ids
        tokens = ids.astype(np.int64) if len(ids) else np.zeros(1, np.int64)  # A sample needs a position.
        labels = np.full(len(tokens), NO_LABEL)
        if len(ids):
            labels[-1] = row.fields["label"]
        return Sample(origin=row.origin, tokens=tokens, labels={"class": labels})


class ClassificationTask(FineTuningTask):
    head = ClassHead

    def applies(self):
        restored_head = (self.restored and self.restored.head) or {}
        return isinstance(self.objective, Classification) or restored_head.get("name") == ClassHead.name

    def with_head(self, architecture):
        return replace(
            architecture, head=architecture.head or {"name": ClassHead.name, "classes": self.objective.classes}
        )

    def training_formatter(self, split, context):
        return ClassFormatter(self.data.files(split), context)

    def validation_metrics(self, totals):
        return super().validation_metrics(totals) | {"accuracy": totals["class"].accuracy}
