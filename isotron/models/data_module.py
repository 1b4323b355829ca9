"""A model's data loaders, each built once, with all the checks that need no weights."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from isotron.configs.data import Split
from isotron.configs.trainer import TrainerConfig
from isotron.data.batching.loaders import EvaluationLoader, TrainingLoader
from isotron.data.batching.mask_warnings import MaskMonitor
from isotron.data.samples import Mixture
from isotron.errors import IsotronError
from isotron.models.identity import require_same_run, run_identity
from isotron.models.spec import ModelSpec


class DataModule:
    def __init__(
        self, spec: ModelSpec[Any], limits: TrainerConfig, warn: Callable[[str], None], steps_done: Callable[[], int]
    ) -> None:
        self._spec = spec
        self._limits = limits
        self._steps_done = steps_done
        self.monitor = MaskMonitor(spec.config.data.on_empty_mask, warn)
        self._evaluation: dict[Split, EvaluationLoader | None] = {}
        self.mixture = cache(spec.load_split)

    def prepare(self, stage: str) -> None:
        """Read everything that Lightning's `stage` will need."""
        if stage == "fit":
            _ = self.training, self.evaluation("validation")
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
        return TrainingLoader(mixture, self._spec.config, self.monitor, self._steps_done)

    def evaluation(self, split: Split) -> EvaluationLoader | None:
        if split not in self._evaluation:
            limit = self._limit(split)
            mixture = self.mixture(split) if limit else Mixture([])
            config = self._spec.config
            self._evaluation[split] = (
                EvaluationLoader(mixture, config, self.monitor, limit) if mixture.datasets else None
            )
        return self._evaluation[split]

    @cached_property
    def identity(self) -> dict[str, Any]:
        return run_identity(self._spec, self.training.mixture)

    def require_same_run(self, identity: dict[str, Any], checkpoint: object) -> None:
        require_same_run(identity, self.identity, checkpoint)

    def _limit(self, split: Split) -> float:
        return self._limits.limit_test_batches if split == "test" else self._limits.limit_val_batches

    def _missing(self, split: Split) -> IsotronError:
        return IsotronError(f"There is no {split} data. Set {self._spec.config.data.keys_for(split)}.")
