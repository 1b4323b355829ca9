"""A task says how a record becomes a sample, which head it needs, what it checks and what it reports."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from isotron.configs.architecture import Architecture
from isotron.configs.data import CorpusData, Split
from isotron.configs.model import ModelConfig
from isotron.configs.predictions import prediction_configs
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.mask_warnings import MaskMonitor
from isotron.data.context import DataContext
from isotron.data.records.dataset import RecordDataset, encode_records
from isotron.data.records.encoding import Encoder
from isotron.data.records.record import Record
from isotron.data.samples import Mixture, Sample, main_term
from isotron.data.text.tokenizer import Tokenizer
from isotron.engine.loss_accumulator import LossAccumulator, TermTotals
from isotron.engine.step import Engine
from isotron.errors import IsotronError
from isotron.losses import Objective
from isotron.losses.preferences import METRIC_NAMES
from isotron.nn.heads import Head


class Task(ABC):
    """A subclass gives `kind` and `load_split`, and `scoring_encoder` for `model.score`. The rest has defaults."""

    kind: ClassVar[str]
    """The kind of model that it trains: gpt, bert, t5 or neva."""
    head: ClassVar[type[Head] | None] = None
    reads_pairs: ClassVar[bool] = False
    special_tokens: ClassVar[Mapping[str, str]] = {}
    """By role, for a new tokenizer that lacks them."""
    sentinels: ClassVar[int] = 0
    main_metrics: ClassVar[Sequence[str]] = ()
    """Those of `validation_metrics` that a run prints beside the loss."""

    def __init__(self, config: ModelConfig, objective: Objective, restored: Architecture | None) -> None:
        """`restored` is the architecture of the model that the run starts from, if there is one."""
        self.config = config
        self.objective = objective
        self.restored: Any = restored

    def applies(self) -> bool:
        return True

    # Checks.

    def problems(self) -> Iterator[str]:
        """What is wrong with the config. They are reported together, before any data is read."""
        objective = self.objective
        name = type(objective).__name__
        if isinstance(self.config.data, CorpusData) and (objective.fields or objective.pairs):
            yield f"{name} needs records, but this recipe reads a corpus."
        elif objective.pairs and not self.reads_pairs:
            yield f"{name} needs pairs, which only GPT reads."
        for split, predicting in prediction_configs(self.config.data).items():
            if predicting.generates and (reason := self.why_no_answers()):
                yield f"model.data.{split}_ds asks for generated answers, but {reason}."

    def why_no_answers(self) -> str | None:
        """None if a sample's last run of supervised tokens is an answer that the model should give."""
        return None if self.head is None else f"a model with a {self.head.name} generates no text"

    def warnings(self) -> Iterator[str]:
        return iter(())

    # The head.

    def with_head(self, architecture: Any) -> Any:
        """The architecture as this task needs it. A saved model stores the result."""
        return architecture

    def is_new(self, weight_name: str) -> bool:
        """Whether the restored model lacks that weight, so that it starts from a random draw."""
        if self.head is None or self.restored is None:
            return False
        return self.restored.predicts_tokens and weight_name.startswith(f"{self.head.name}.")

    # Encoding.

    def configure_tokenizer(self, tokenizer: Tokenizer) -> None:  # noqa: B027
        """Tell the tokenizer how the data is laid out, so that a saved model remembers."""

    @abstractmethod
    def load_split(self, split: Split, context: DataContext) -> Mixture: ...

    def scoring_encoder(self, prompt_template: str | None, context: DataContext) -> Encoder:
        """For records that the caller hands to the model."""
        raise IsotronError(f"{type(self).__name__} cannot score records.")

    def samples_to_score(
        self, records: Sequence[Record], prompt_template: str | None, context: DataContext
    ) -> list[Sample]:
        encoder = self.scoring_encoder(prompt_template, context.without_fields())
        if not records:
            return []
        dataset = RecordDataset(encode_records("records", records, encoder), encoder, context)
        MaskMonitor("warn", logging.getLogger("isotron").warning).review(dataset)
        return [dataset.sample(index, None) for index in range(len(dataset))]

    # A global batch. All ranks call these together.

    def forward_backward(
        self, engine: Engine, batch: GlobalBatch, fields: Mapping[str, Tensor], step: int
    ) -> LossAccumulator:
        return engine.forward_backward(batch, self.objective, fields, step)

    def evaluate(self, engine: Engine, batch: GlobalBatch, fields: Mapping[str, Tensor]) -> dict[str, TermTotals]:
        return engine.evaluate(batch, self.objective, fields)

    # Metrics. `totals` has an entry for each term of the loss.

    def training_metrics(self, totals: Mapping[str, TermTotals]) -> dict[str, float]:
        metrics = {f"train_{name}": value for name, value in main_term(totals).metric_means.items()}
        return metrics | {"reduced_train_loss": sum(term.loss for term in totals.values())}

    def validation_metrics(self, totals: Mapping[str, TermTotals]) -> dict[str, float]:
        """They are logged with `val_` or `test_` in front."""
        main = main_term(totals)
        return {
            **main.metric_means,
            "loss": sum(term.loss for term in totals.values()),
            "token_loss": main.token_loss,
            "samples": main.samples,
            "tokens": main.tokens,
            "masked_samples": main.masked_samples,
        }

    def training_metric_names(self, architecture: Any) -> list[str]:
        """List the names that `training_metrics` will give, so that a monitor can be checked before training."""
        return [*(f"train_{name}" for name in self._objective_metrics), "reduced_train_loss"]

    def validation_metric_names(self, architecture: Any) -> list[str]:
        """List the names that `validation_metrics` will give. The data has been read by then."""
        return [*self._objective_metrics, "loss", "token_loss", "samples", "tokens", "masked_samples"]

    @property
    def _objective_metrics(self) -> Sequence[str]:
        return next((names for kind, names in METRIC_NAMES.items() if isinstance(self.objective, kind)), ())
