"""The base class of classification and tagging, which have a linear head with an output for each label."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from isotron.configs.architecture import BertArchitecture, BertHead, parse_architecture
from isotron.configs.bert_tasks import TextData
from isotron.configs.data import SPLITS, Split
from isotron.configs.limits import MAX_LABELS
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import Targets
from isotron.data.context import DataContext
from isotron.data.records.labels import USUAL_MARKS, Label, LabelIndex, are_placeholders, folded
from isotron.data.records.limits import too_many
from isotron.data.records.record import Record
from isotron.data.records.seen_labels import SeenLabels, scan_labels
from isotron.data.records.texts import TextFormatter
from isotron.data.samples import Mixture
from isotron.engine.totals import TermTotals
from isotron.errors import IsotronError, first_few
from isotron.nn.heads import Head, Scores
from isotron.tasks.class_weights import with_class_weights
from isotron.tasks.text_task import TextTask

if TYPE_CHECKING:
    from isotron.engine.step import Engine

_LOGITS_AT_ONCE = 2**24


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
        """Compute the cross-entropy at each target. The outputs for the metrics are the prediction and the label."""
        rows = max(_LOGITS_AT_ONCE // len(self.weight), 1)
        if len(hidden) <= rows:
            losses, predicted = self._losses(hidden, targets.labels)
        else:  # The logits are too large to keep, so the backward pass recomputes them in pieces.
            pieces = zip(hidden.split(rows), targets.labels.split(rows), strict=True)
            results = [checkpoint(self._losses, *piece, use_reentrant=False) for piece in pieces]
            losses, predicted = map(torch.cat, zip(*results, strict=True))
        return Scores(-losses, predicted == targets.labels, torch.stack([predicted, targets.labels], 1))

    def _losses(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self(hidden)
        return nn.functional.cross_entropy(logits, labels, reduction="none"), logits.argmax(1)


class LabelFormatter(TextFormatter):
    """The base class of the formatters that map a record's labels to the outputs of the head."""

    def __init__(self, data: TextData, split: Split, context: DataContext, task: LabelledTask) -> None:
        self._configured = task.options.labels
        # In label columns that have nothing but ones, a gap can only mean that the label does not apply.
        self._gaps_are_zeros = bool(task.label_columns) and not task.is_regression and task.seen_labels.numbers == [1]
        settings = [self._configured, sorted(task.no_label_marks), data.files(split).on_overlong, self._gaps_are_zeros]
        super().__init__(data, split, context, *settings)
        self._index = LabelIndex(self.head.labels, self._configured, task.no_label_marks)


class LabelledTask(TextTask):
    head = LabelHead
    has_classes = True
    formatter_class: ClassVar[type[LabelFormatter]]

    def __init__(self, *args: Any, resumed_head: BertHead | None = None) -> None:
        super().__init__(*args)
        self._resumed_head = resumed_head

    @abstractmethod
    def read_labels(self, record: Record, key: Any) -> Iterator[tuple[str, Label]]:
        """Yield the field name and the label of each of the record's samples. `key` is the config's `label_key`."""

    def formatter(self, data: TextData, split: Split, context: DataContext) -> LabelFormatter:
        return self.formatter_class(data, split, context, self)

    def with_resumed_head(self, keys: Mapping[str, Any]) -> Self:
        """Keep the resumed run's labels. The files may have been edited since, or be read differently today."""
        head = parse_architecture(BertHead, keys, "The checkpoint's head cannot be built")
        has_its_labels = self.options.labels is None or tuple(self.options.labels) == head.labels
        has_its_type = getattr(self.options, "problem_type", None) in (None, head.problem_type)
        if head == self._resumed_head or not (head.task == self.name and has_its_labels and has_its_type):
            return self
        return type(self)(self.config, self.objective, self.restored, resumed_head=head)

    def choose_head(self) -> BertHead:
        return self._resumed_head or self.head_for_data()

    @abstractmethod
    def head_for_data(self) -> BertHead:
        """Return the restored head with the config's changes, or a new one for the labels of the training data."""

    @property
    def keeps_head(self) -> bool:
        """True if training continues with the restored head. `model.labels` may list its labels in another order."""
        restored = self.restored_head
        configured = self.options.labels
        if restored is None or self.options.new_head:
            return False
        return configured is None or set(configured) == set(restored.labels) or self._can_name_outputs(configured)

    @property
    def kept_head(self) -> BertHead:
        """The restored head if it is kept, and otherwise a blank one."""
        return (self.keeps_head and self.restored_head) or BertHead(task=self.name)

    @property
    def known_labels(self) -> tuple[str, ...] | None:
        """The head's labels, or None if they must come from the training data."""
        if self._resumed_head:
            return self._resumed_head.labels
        names = self.options.labels
        if self.restored_head and self.keeps_head:
            if not names and are_placeholders(self.restored_head.labels) and not self.config.peft.restore_from_path:
                names = self.label_columns or self._scanned.declared
            if not self._can_name_outputs(names or ()):
                return self.restored_head.labels
        return tuple(names or self.label_columns) or None

    @property
    def label_columns(self) -> Sequence[str]:
        """The columns that `label_key` lists in the first split with files, if each label has a column."""
        key = next((files.label_key for files in map(self.data.files, SPLITS) if files.file_names), None)
        return key if isinstance(key, list) else ()

    def _can_name_outputs(self, names: Sequence[str]) -> bool:
        """Return True if the restored head has one output for each of `names`, and no names of its own."""
        labels = self.restored_head.labels if self.restored_head else ()
        return len(labels) == len(names) and are_placeholders(labels)

    @cached_property
    def _scanned(self) -> SeenLabels:
        """The labels of the training data. If the head's labels are known, any split's files will do."""
        data = self.data
        are_known = self.keeps_head or self.options.labels or self.label_columns
        splits = [split for split in SPLITS if data.files(split).file_names] if are_known else []
        split = splits[0] if splits else "train"
        # Without files, `label_key` may be meant for records that the trainer is yet to get. They replace the head.
        read = partial(self.read_labels, key=None if data.is_built_in else data.files(split).label_key)
        built_in = () if self.keeps_head or self.label_columns else self.built_in_records(split)
        return scan_labels(data, split, read, self.formatter_class.options_for(data, split), built_in)

    @cached_property
    def seen_labels(self) -> SeenLabels:
        """The labels of the training data, without those that mean "no label"."""
        return self._scanned.without(self.no_label_marks)

    @cached_property
    def no_label_marks(self) -> frozenset[str]:
        """The values that mean "no label" in this run's files, normalized by `folded`."""
        if self.options.no_label is not None:
            return frozenset(map(folded, self.options.no_label))
        seen = self._scanned
        labels = self.known_labels or ()
        marks = USUAL_MARKS.difference(map(folded, [*labels, *seen.declared]))
        if len(labels) < 2 or self.is_regression or seen.without(USUAL_MARKS).has_fractions:
            return marks - seen.real_marks(self.is_regression)
        return marks

    @property
    def is_regression(self) -> bool:
        """True if the config or the kept head says that the labels are quantities."""
        head = self._resumed_head or self.kept_head
        return (getattr(self.options, "problem_type", None) or head.problem_type) == "regression"

    def labels_in_data(self) -> tuple[str, ...]:
        """Return the classes for a new head. If merging and masking leave too few, loading the data says so."""
        labels = self.seen_labels.classes
        if len(labels) > MAX_LABELS:
            files = first_few(self.data.train_ds.file_names or ())
            raise IsotronError(f"The training data ({files}) {too_many('different labels', MAX_LABELS)}")
        if len(labels) > 1:
            return labels
        if not self.data.has_records("train"):  # The trainer may yet be given records, whose labels replace these.
            return ("LABEL_0", "LABEL_1")
        if len(self._scanned.counts) < 2:
            raise self._too_few_classes()
        return tuple(sorted(self._scanned.counts))

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        # These checks are not in `problems`, because a resumed run's head may settle them.
        if self.options.no_label is None and "-1" in self.no_label_marks and self._scanned.has_many_minus_ones:
            self._refuse_unclear_minus_one()
        head = self.chosen_head
        has_classes = head.problem_type != "regression" and not head.vector_labels
        if has_classes and not self.known_labels and len(self.seen_labels.classes) < 2:
            raise self._too_few_classes()
        load = partial(super().load_split, context=context)
        return with_class_weights(load, split, self.config.loss.class_weights, head, self.options.labels)

    def _refuse_unclear_minus_one(self) -> None:
        others = self.seen_labels
        labels = self.known_labels or ()
        if others.numbers == [1] or (others.numbers == [0, 1] and len(labels) in (0, 3)):
            raise IsotronError(
                f"The labels are -1, {' and '.join(others.classes)}, and -1 is as common as a class would be. If it "
                "marks rows without a label, set model.no_label=[-1]. If it is a class, "
                + ("write the labels as the model's names." if labels else "set model.labels=[-1,0,1].")
            )

    def _too_few_classes(self) -> IsotronError:
        labels = self.seen_labels.classes
        found = f"only the label {labels[0]!r}" if labels else "no labels"
        if marks := sorted(self._scanned.counts.keys() - self.seen_labels.counts.keys()):
            found += f", since {first_few(marks)} is read as no label"
        return IsotronError(
            f"A new head needs two labels or more, and the training data has {found}. "
            "Check model.data.train_ds.file_names, or name them in model.labels."
        )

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

    def evaluate(self, engine: Engine, batch: GlobalBatch, fields: Mapping[str, Tensor]) -> dict[str, TermTotals]:
        fields = {**fields, **self.extra_fields(engine, batch)}
        totals = engine.evaluate(batch, self.objective, fields, keeps_outputs=True)
        return {
            term: replace(each, outputs=list(map(self.kept_for_scores, each.outputs))) for term, each in totals.items()
        }

    def kept_for_scores(self, outputs: Tensor) -> Any:
        """Reduce the head's outputs for one sample to what `scores` needs, since a whole set's are held at once."""
        return outputs
