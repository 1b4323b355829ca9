"""A model's data loaders, each built once, with all the checks that need no weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from isotron.configs.data import Split
from isotron.configs.trainer import TrainerConfig
from isotron.data.batching.loaders import EvaluationLoader, TrainingLoader
from isotron.data.batching.mask_warnings import MaskMonitor
from isotron.data.samples import Mixture
from isotron.errors import IsotronError
from isotron.runs.identity import Identity, objective_identity, require_same_run, run_identity
from isotron.runs.objective_identity import objective_digests
from isotron.specs.base import ModelSpec


@dataclass(frozen=True)
class DataOffset:
    """The difference between a run's position in its data and its step. It is zero until the epoch length changes."""

    batches: int = 0
    consumed_samples: int = 0
    """The correction to the count of samples, since earlier epochs had another length."""


class DataModule:
    def __init__(
        self, spec: ModelSpec[Any], limits: TrainerConfig, warn: Callable[[str], None], steps_done: Callable[[], int]
    ) -> None:
        self._spec = spec
        self.given_config = spec.given_config
        self._limits = limits
        self._steps_done = steps_done
        self.monitor = MaskMonitor(spec.config.data.on_empty_mask, warn)
        self._evaluation: dict[Split, EvaluationLoader | None] = {}
        self._warn_once = cache(warn)
        self.mixture = cache(self._load)
        self.offset = DataOffset()

    def _load(self, split: Split) -> Mixture:
        mixture = self._spec.load_split(split)
        for warning in mixture.warnings:
            self._warn_once(warning)
        return mixture

    def prepare(self, stage: str) -> None:
        """Read everything that Lightning's `stage` will need."""
        if stage == "fit":
            _ = self.training, self.evaluation("validation"), self.objective_identity
            return
        split: Split = "test" if stage == "test" else "validation"
        if self.evaluation(split) is None:
            if self._limit(split) == 0:
                key = "limit_test_batches" if split == "test" else "limit_val_batches"
                raise IsotronError(f"There is nothing to score: trainer.{key} is 0.")
            raise self._missing(split)

    @cached_property
    def training(self) -> TrainingLoader:
        mixture = self.mixture("train")
        if not mixture.datasets:
            raise self._missing("train")
        return TrainingLoader(mixture, self._spec.config, self.monitor, self.next_batch)

    def evaluation(self, split: Split) -> EvaluationLoader | None:
        if split not in self._evaluation:
            limit = self._limit(split)
            mixture = self.mixture(split) if limit else Mixture([])
            config = self._spec.config
            self._evaluation[split] = (
                EvaluationLoader(mixture, config, self.monitor, limit) if mixture.datasets else None
            )
        return self._evaluation[split]

    @property
    def validation_fingerprint(self) -> str:
        """A fingerprint of the samples that validation scores. It is empty if there are none."""
        validation = self.evaluation("validation")
        return validation.fingerprint if validation else ""

    def fingerprint(self, stage: str) -> str:
        """Return a fingerprint of all samples that Lightning's `stage` reads."""
        if stage == "fit":
            return str([each.fingerprint() for each in self.training.mixture.datasets]) + self.validation_fingerprint
        loader = self.evaluation("test" if stage == "test" else "validation")
        return loader.fingerprint if loader else ""

    def continue_at(self, offset: DataOffset) -> None:
        self.offset = offset

    def next_batch(self) -> int:
        return self._steps_done() + self.offset.batches

    def consumed_samples(self, steps: int) -> int:
        return self.training.consumed_samples(steps + self.offset.batches) + self.offset.consumed_samples

    def total_steps(self, offset: DataOffset) -> int:
        return self._limits.total_steps(len(self.training), offset.batches)

    def offset_after(self, checkpoint: Mapping[str, Any]) -> DataOffset:
        """Find where a checkpoint's run resumes in the current data, which is always in the epoch that it was in.

        If epochs have grown, the run keeps its number of steps into that epoch. Otherwise it keeps the fraction done.
        """
        stored = DataOffset(**checkpoint["data_offset"])
        step = checkpoint["global_step"]
        before, now = checkpoint["steps_per_epoch"], len(self.training)
        if not step + stored.batches:
            return stored
        epoch, latest = divmod(step + stored.batches - 1, before)
        index = epoch * now + min(latest + 1, (latest + 1) * now // before)
        counted = self.training.consumed_samples(index)
        consumed = checkpoint["metrics"].get("consumed_samples", counted + stored.consumed_samples)
        return DataOffset(index - step, consumed - counted)

    @property
    def identity(self) -> Identity:
        return self._identity_without_objective | self.objective_identity

    @cached_property
    def objective_identity(self) -> Identity:
        """The objective's entries, cached before the first step, which may change what the objective reads."""
        objective = self._spec.objective
        is_users = not type(objective).__module__.startswith("isotron.")
        return objective_identity(self._spec, objective_digests(objective) if is_users else None)

    def forget_objective(self) -> None:
        vars(self).pop("objective_identity", None)

    def require_same_run(self, identity: Identity, checkpoint: object, *allowed: bool) -> None:
        require_same_run(identity, self.identity, checkpoint, *allowed)

    @cached_property
    def _identity_without_objective(self) -> Identity:
        return run_identity(self._spec, self.training.mixture)

    def _limit(self, split: Split) -> float:
        return self._limits.limit_test_batches if split == "test" else self._limits.limit_val_batches

    def _missing(self, split: Split) -> IsotronError:
        return IsotronError(f"There is no {split} data. Set {self._spec.config.data.keys_for(split)}.")
