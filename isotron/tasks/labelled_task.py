"""What classifying and tagging share: a linear head with an output for each label."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from isotron.configs.architecture import BertArchitecture, BertHead
from isotron.configs.data import SPLITS
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import Targets
from isotron.data.records.labels import Label, SeenLabels, scan_labels
from isotron.data.records.record import Record
from isotron.engine.head_outputs import evaluate_with_outputs
from isotron.engine.loss_accumulator import TermTotals
from isotron.engine.nn.heads import Head
from isotron.engine.nn.output_layer import Scores
from isotron.engine.step import Engine
from isotron.errors import IsotronError, first_few
from isotron.tasks.text_task import TextTask


class LabelHead(Head):
    name = "classifier"

    def __init__(self, architecture: BertArchitecture) -> None:
        super().__init__(architecture)
        assert architecture.head is not None
        self.settings = architecture.head
        self.weight = nn.Parameter(torch.empty(len(self.settings.labels), architecture.hidden_size))
        self.bias = nn.Parameter(torch.empty(len(self.settings.labels)))

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden.float(), self.weight.float(), self.bias.float())

    def score(self, hidden: Tensor, targets: Targets) -> Scores:
        """Its outputs are the prediction and the label."""
        logits = self(hidden)
        predicted = logits.argmax(1)
        losses = nn.functional.cross_entropy(logits, targets.labels, reduction="none")
        return Scores(-losses, predicted == targets.labels, torch.stack([predicted, targets.labels], 1))


class LabelledTask(TextTask):
    head = LabelHead

    @staticmethod
    @abstractmethod
    def read_label(record: Record, key: str | None) -> Label: ...

    @property
    def keeps_head(self) -> bool:
        """`model.labels` may give the restored head's labels in another order, which is then the data's."""
        restored = self.restored_head
        configured = self.options.labels
        if restored is None or self.options.new_head:
            return False
        return configured is None or set(configured) == set(restored.labels) or self._names_unnamed_outputs

    @property
    def kept_head(self) -> BertHead:
        """Or a blank one."""
        return (self.keeps_head and self.restored_head) or BertHead(task=self.name)

    @property
    def known_labels(self) -> tuple[str, ...] | None:
        """Unless the training data has to tell them."""
        if self.restored_head and self.keeps_head and not self._names_unnamed_outputs:
            return self.restored_head.labels
        return self.options.labels and tuple(self.options.labels)

    @property
    def _names_unnamed_outputs(self) -> bool:
        """transformers numbers the labels that were never given a name."""
        placeholders = tuple(f"LABEL_{number}" for number in range(len(self.options.labels or ())))
        return self.restored_head is not None and self.restored_head.labels == placeholders

    @cached_property
    def seen_labels(self) -> SeenLabels:
        """Of the training data. For a head that is kept, any of the user's files will do, but no built-in data."""
        data = self.data
        splits = [split for split in SPLITS if data.files(split).file_names] if self.known_labels else []
        split = splits[0] if splits else "train"
        read = partial(self.read_label, key=data.files(split).label_key)
        return scan_labels(data, split, read, self.name, () if self.keeps_head else self.built_in_records(split))

    def labels_in_data(self) -> tuple[str, ...]:
        labels = self.seen_labels.in_order
        if len(labels) < 2:
            found = f"only the label {labels[0]!r}" if labels else "no labels"
            raise IsotronError(
                f"A new head needs two labels or more, and the training data has {found}. "
                "Check model.data.train_ds.file_names, or name them in model.labels."
            )
        return labels

    def is_new(self, weight_name: str) -> bool:
        if weight_name.startswith("pooler."):
            return self.restored is not None and not self.restored.has_pooler
        return weight_name.startswith(f"{LabelHead.name}.") and not self.keeps_head

    def warnings(self) -> Iterator[str]:
        if self.keeps_head:
            return
        head = self.chosen_head
        name = self.config.restore_from_path or "The model"
        reason = f"The head of {name} is replaced" if self.restored_head else f"{name} has no head to {self.name} with"
        kind = f"{head.problem_type.replace('_', ' ')} with " if head.problem_type else ""
        yield f"{reason}, so a new one starts from random weights, for {kind}the labels {first_few(head.labels, 10)}."
        if "-1" in head.labels and not self.options.labels:
            yield 'The label -1 is a class like any other. If it means "no label", give those rows "train": false.'

    def evaluate(self, engine: Engine, batch: GlobalBatch, fields: Mapping[str, Tensor]) -> dict[str, TermTotals]:
        return evaluate_with_outputs(engine, batch, self.objective, fields)
