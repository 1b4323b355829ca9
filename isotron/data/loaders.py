"""Global batches for training and for evaluation. They are the same on every rank and at every layout."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from isotron.configs.model import ModelConfig
from isotron.data.batches import GlobalBatch
from isotron.data.masks import MaskMonitor
from isotron.data.order import TrainingOrder
from isotron.data.samples import Mixture, SampleSet
from isotron.errors import IsotronError
from isotron.seeding import derive_seed


class TrainingLoader:
    """Keeps no position of its own: a batch is a function of its step, which `steps_done` supplies."""

    def __init__(
        self, mixture: Mixture, config: ModelConfig, monitor: MaskMonitor, steps_done: Callable[[], int]
    ) -> None:
        self.mixture = mixture
        self._config, self._monitor, self._steps_done = config, monitor, steps_done
        self._order = TrainingOrder(mixture, config.seed)
        available, batch_size = len(self._order), config.global_batch_size
        self.samples_per_epoch = available - available % batch_size if mixture.drop_last else available
        if not self.samples_per_epoch:
            raise IsotronError(
                f"model.data.train_ds.drop_last leaves nothing: there are {available} samples, "
                f"and model.global_batch_size is {batch_size}."
            )
        everything = (each.sample(index, 0) for each in mixture.sets for index in range(len(each)))
        monitor.require_supervision(everything, "the training data", mixture.sets[0])
        for sample_set in mixture.sets:
            monitor.review(sample_set)

    def __len__(self) -> int:
        """The steps in an epoch."""
        return math.ceil(self.samples_per_epoch / self._config.global_batch_size)

    def __iter__(self) -> Iterator[GlobalBatch]:
        """What is left of the current epoch."""
        first = self._steps_done()
        for step in range(first, (first // len(self) + 1) * len(self)):
            yield self.batch(step)

    def batch(self, step: int) -> GlobalBatch:
        config = self._config
        epoch, index = divmod(step, len(self))
        start = index * config.global_batch_size
        stop = min(start + config.global_batch_size, self.samples_per_epoch)
        drawn = [self._order.at(epoch * len(self._order) + i) for i in range(start, stop)]
        for sample_set in self.mixture.sets:
            self._monitor.observe(sample_set, (sample for source, sample in drawn if source is sample_set))
        return GlobalBatch.weigh([sample for _, sample in drawn], config.loss.reduction, config.micro_batch_size)

    def consumed_samples(self, steps: int) -> int:
        epochs, rest = divmod(steps, len(self))
        return epochs * self.samples_per_epoch + rest * self._config.global_batch_size


class EvaluationLoader:
    """One unshuffled pass over each set. The limit and drop_last apply to each, and only choose samples."""

    def __init__(self, mixture: Mixture, config: ModelConfig, monitor: MaskMonitor, limit: float) -> None:
        self._config, self._monitor = config, monitor
        self._sets = dict(zip(mixture.names or _distinct_names(mixture), mixture.sets, strict=True))
        self._scored: dict[str, int] = {}
        self.dropped: dict[str, int] = {}
        for name, sample_set in self._sets.items():
            self._scored[name], self.dropped[name] = self._choose(sample_set, limit)
            scored = (sample_set.sample(index, None) for index in range(self._scored[name]))
            monitor.require_supervision(scored, f"what is scored of {sample_set.name}", sample_set)
            monitor.review(sample_set)

    def __len__(self) -> int:
        return sum(math.ceil(count / self._config.global_batch_size) for count in self._scored.values())

    def __iter__(self) -> Iterator[GlobalBatch]:
        config = self._config
        for name, sample_set in self._sets.items():
            for start in range(0, self._scored[name], config.global_batch_size):
                stop = min(start + config.global_batch_size, self._scored[name])
                samples = [sample_set.sample(index, None) for index in range(start, stop)]
                self._monitor.observe(sample_set, samples)
                yield GlobalBatch.weigh(samples, config.loss.reduction, config.micro_batch_size, name)

    @cached_property
    def fingerprint(self) -> str:
        return f"{derive_seed(0, *((each.fingerprint(), self._scored[name]) for name, each in self._sets.items())):x}"

    def _choose(self, sample_set: SampleSet, limit: float) -> tuple[int, int]:
        """How many of the set's first samples are scored, and how many more drop_last left out."""
        batch_size = self._config.global_batch_size
        allowed = limit * batch_size if isinstance(limit, int) else max(1, round(limit * len(sample_set)))
        count = min(allowed, len(sample_set))
        dropped = count % batch_size if self._config.data.validation_drop_last else 0
        if dropped == count:
            raise IsotronError(
                f"model.data.validation_drop_last=true leaves nothing of {sample_set.name}: {count} samples do "
                f"not fill a global batch of {batch_size}. Set it to false, or lower model.global_batch_size."
            )
        return count - dropped, dropped


def _distinct_names(mixture: Mixture) -> list[str]:
    stems = [Path(sample_set.name).stem for sample_set in mixture.sets]
    return stems if len(set(stems)) == len(stems) else [f"{stem}_{i}" for i, stem in enumerate(stems)]
