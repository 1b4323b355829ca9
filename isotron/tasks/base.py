"""The base classes of tasks. A task defines its samples, its head, its batches, its checks and its metrics."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor

from isotron.configs.architecture import Architecture, Options
from isotron.configs.corpus_data import CorpusData
from isotron.configs.data import DataConfig, RecordData, Split
from isotron.configs.model import ModelConfig
from isotron.configs.predictions import prediction_configs
from isotron.data import builtin
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.mask_warnings import MaskMonitor
from isotron.data.context import DataContext
from isotron.data.records.dataset import RecordDataset, encode_records, load_records
from isotron.data.records.encoding import Formatter
from isotron.data.records.prompts import TemplateFormatter
from isotron.data.records.record import Record
from isotron.data.records.trained_columns import remember_prompt_format
from isotron.data.samples import Mixture, Sample, main_term
from isotron.data.text.tokenizer import Tokenizer
from isotron.engine.totals import TermTotals
from isotron.errors import IsotronError
from isotron.losses import Objective
from isotron.losses.preferences import METRIC_NAMES
from isotron.nn.heads import Head

if TYPE_CHECKING:  # Importing a task must not import megatron-core, which takes seconds.
    from isotron.engine.loss_accumulator import LossAccumulator
    from isotron.engine.step import Engine


class Task(ABC):
    """A subclass must define `kind` and `load_split`, plus `scoring_formatter` to support `model.score`."""

    kind: ClassVar[str]
    """The kind of model that the task trains: gpt, bert, t5 or neva."""
    data_class: ClassVar[type[DataConfig]] = DataConfig
    options_class: ClassVar[type[Options]] = Options
    head: ClassVar[type[Head] | None] = None
    reads_pairs: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False
    """True if the task applies `model.loss.class_weights`."""
    special_tokens: ClassVar[Mapping[str, str]] = {}
    """The tokens to add to a new tokenizer that lacks them, by role."""
    sentinels: ClassVar[int] = 0
    main_metrics: ClassVar[Sequence[str]] = ()
    """The validation metrics that a run prints beside the loss."""
    extra_forward_passes: ClassVar[int] = 0
    """The forward passes that `forward_backward` runs before the ordinary one, for the estimate of a step's time."""

    def __init__(self, config: ModelConfig, objective: Objective, restored: Architecture | None) -> None:
        """Set up the task. `restored` is the architecture of the model that the run starts from, if any."""
        self.config = config
        self.objective = objective
        self.restored: Any = restored

    def applies(self) -> bool:
        return True

    @property
    def data(self) -> Any:
        """The keys under `model.data`, or the defaults of `data_class` if the config is for another task."""
        return self.config.data if isinstance(self.config.data, self.data_class) else self.data_class()

    @property
    def options(self) -> Any:
        """The task's own keys, or the defaults of `options_class` for a model that is restored without a recipe."""
        return self.config.options if isinstance(self.config.options, self.options_class) else self.options_class()

    # Checks.

    def problems(self) -> Iterator[str]:
        """Yield the config's mistakes, which are reported together before any data is read."""
        objective = self.objective
        name = type(objective).__name__
        if isinstance(self.config.data, CorpusData) and (objective.fields or objective.pairs):
            yield f"{name} needs records, but this recipe reads a corpus."
        elif objective.pairs and not self.reads_pairs:
            yield f"{name} needs pairs, which only GPT reads."
        if self.config.loss.class_weights is not None and not self.has_classes:
            yield "model.loss.class_weights is for bert_classify and bert_tag. This recipe has no classes to weight."
        for split, predicting in prediction_configs(self.config.data).items():
            if predicting.generates and (reason := self.why_no_answers()):
                yield f"model.data.{split}_ds asks for generated answers, but {reason}."

    def why_no_answers(self) -> str | None:
        """Say why validation cannot generate answers, or return None if a sample's last supervised span is one."""
        return None if self.head is None else f"a model with a {self.head.name} generates no text"

    def warnings(self) -> Iterator[str]:
        return iter(())

    # The head and other models.

    def with_head(self, architecture: Any) -> Any:
        """Return the architecture with this task's head. A saved model stores the result."""
        return architecture

    def is_new(self, weight_name: str) -> bool:
        """Return True if the restored model lacks the weight, which is then initialized randomly."""
        if self.head is None or self.restored is None:
            return False
        return self.restored.predicts_tokens and weight_name.startswith(f"{self.head.name}.")

    def with_resumed_head(self, keys: Mapping[str, Any]) -> Self:
        """Return the task for resuming a checkpoint whose `model.head` has `keys`, or this one if they don't matter."""
        return self

    def frozen_models(self) -> Mapping[str, str]:
        """Name further models that the task runs but never trains, such as a teacher, as `{config key: path}`.

        Each must be of the task's `kind`, and may have any shape. A run builds it at its own layout, as
        `engine.frozen[key]`, and counts it in its memory and its identity. It is never saved.
        """
        return {}

    # Samples.

    def configure_tokenizer(self, tokenizer: Tokenizer) -> None:  # noqa: B027
        """Record the data's format in the tokenizer, so that a saved model uses the same one."""

    @abstractmethod
    def load_split(self, split: Split, context: DataContext) -> Mixture: ...

    def scoring_formatter(self, prompt_template: str | None, context: DataContext) -> Formatter:
        """Build the formatter for records that are passed to `model.score`."""
        raise IsotronError(f"{type(self).__name__} cannot score records.")

    def samples_to_score(
        self, records: Sequence[Record], prompt_template: str | None, context: DataContext
    ) -> list[Sample]:
        formatter = self.scoring_formatter(prompt_template, context.without_fields())
        if not records:
            return []
        dataset = RecordDataset(encode_records("records", records, formatter), formatter, context)
        MaskMonitor("warn", logging.getLogger("isotron").warning).review(dataset)
        return [dataset.sample(index, None) for index in range(len(dataset))]

    # One global batch, in the order of the calls. All ranks make each call together.

    def make_batch(self, engine: Engine, batch: GlobalBatch, step: int | None) -> GlobalBatch:
        """Turn the loader's batch into the one to learn from, for instance by generating answers to its prompts.

        A run calls this once a step, even if the step is retried for lack of memory. `step` is None in validation.
        Build the result with `GlobalBatch.weighted`, since `batch` is split already. Every rank must return the same
        batch, and randomness must depend only on the seed, the step and the sample.
        """
        return batch

    def extra_fields(self, engine: Engine, batch: GlobalBatch) -> Mapping[str, Tensor]:
        """Compute further `TokenBatch.fields` for the objective, such as a frozen model's `score(batch).log_probs`."""
        return {}

    def forward_backward(
        self, engine: Engine, batch: GlobalBatch, fields: Mapping[str, Tensor], step: int
    ) -> LossAccumulator:
        return engine.forward_backward(batch, self.objective, {**fields, **self.extra_fields(engine, batch)}, step)

    def evaluate(self, engine: Engine, batch: GlobalBatch, fields: Mapping[str, Tensor]) -> dict[str, TermTotals]:
        return engine.evaluate(batch, self.objective, {**fields, **self.extra_fields(engine, batch)})

    # Planning.

    def longest_sample(self, length: int) -> tuple[int, int]:
        """Count the sequences and the supervised positions of a sample whose sequences have `length` tokens."""
        sequences = 2 if self.objective.pairs else 1
        return sequences, sequences * length

    def batch_memory(self, sequences: int, width: int) -> dict[str, float]:
        """Estimate, by name, the bytes that a rank holds for a whole batch of `sequences`, at hidden size `width`."""
        return {}

    # Metrics. `totals` has an entry for each term of the loss.

    def training_metrics(self, totals: Mapping[str, TermTotals]) -> dict[str, float]:
        metrics = {f"train_{name}": value for name, value in main_term(totals).metric_means.items()}
        return metrics | {"reduced_train_loss": sum(term.loss for term in totals.values())}

    def validation_metrics(self, totals: Mapping[str, TermTotals]) -> dict[str, float]:
        """Compute the metrics of a whole set, which are logged with the prefix `val_` or `test_`."""
        main = main_term(totals)
        return {
            **main.metric_means,
            "loss": sum(term.loss for term in totals.values()),
            **({"token_loss": main.token_loss} if self.head is None else {}),
            "samples": main.samples,
            "tokens": main.tokens,
            "masked_samples": main.masked_samples,
        }

    def training_metric_names(self, architecture: Any) -> list[str]:
        """List the names that `training_metrics` will return, so that a monitor can be checked before training."""
        return [*(f"train_{name}" for name in self._objective_metrics), "reduced_train_loss"]

    def validation_metric_names(self, architecture: Any) -> list[str]:
        """List the names that `validation_metrics` will return. The data has been read by then.

        A recipe that monitors a metric with a new name must set the monitor's `mode` too.
        """
        losses = ["loss", "token_loss"] if self.head is None else ["loss"]
        return [*self._objective_metrics, *losses, "samples", "tokens", "masked_samples"]

    @property
    def _objective_metrics(self) -> Sequence[str]:
        return next((names for kind, names in METRIC_NAMES.items() if isinstance(self.objective, kind)), ())


class RecordTask(Task):
    """A task that reads files of records, or built-in records if the config names no file."""

    data_class: ClassVar[type[DataConfig]] = RecordData
    built_in_records = staticmethod(builtin.records)

    @abstractmethod
    def formatter(self, data: Any, split: Split, context: DataContext) -> Formatter:
        """Build the formatter for a split of `data`. Training and scoring both use it, unless they are overridden."""

    def training_formatter(self, split: Split, context: DataContext) -> Formatter:
        return self.formatter(self.data, split, context)

    def scoring_formatter(self, prompt_template: str | None, context: DataContext) -> Formatter:
        return self.formatter(self.data.for_scoring(prompt_template, context.positions), "validation", context)

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        if not self.data.has_records(split):
            return Mixture([])
        formatter_of = partial(self.training_formatter, context=context)
        mixture = load_records(self.data, split, formatter_of, context, self.built_in_records)
        if split == "train" and isinstance(formatter := formatter_of(split), TemplateFormatter):
            remember_prompt_format(formatter, self.data)
        return mixture
