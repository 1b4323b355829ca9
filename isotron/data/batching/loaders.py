"""Loaders of training and evaluation batches, which are the same on every rank and in every parallel layout."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from isotron.configs.model import ModelConfig
from isotron.data.batching.global_batch import GlobalBatch, LazySample, LazySamples, lazy_sample
from isotron.data.batching.mask_warnings import MaskMonitor
from isotron.data.holdout import HELD_OUT
from isotron.data.samples import Dataset, Mixture
from isotron.errors import IsotronError
from isotron.seeding import derive_seed


class Loader(ABC):
    """A stateless loader. A batch depends only on its index and has no side effects, so it can be prefetched."""

    def __init__(self, config: ModelConfig, monitor: MaskMonitor) -> None:
        self._config = config
        self._monitor = monitor

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, index: int) -> GlobalBatch: ...

    @abstractmethod
    def longest_samples(self) -> list[LazySample]:
        """Return the longest sample of each dataset."""

    def has_batch(self, index: int) -> bool:
        return index < len(self)

    def indices(self) -> range:
        """Return the indices of the batches that an iteration started now would yield."""
        return range(len(self))

    def __iter__(self) -> Iterator[GlobalBatch]:
        for index in self.indices():
            yield self.observed(self.batch(index))

    def observed(self, batch: GlobalBatch) -> GlobalBatch:
        """Report the fully masked samples of a batch that is about to be used, and return the batch."""
        pairs = list(zip(batch.datasets, batch.lazy, strict=True))
        for dataset in dict.fromkeys(batch.datasets):
            self._monitor.observe(dataset, (sample for source, sample in pairs if source is dataset))
        return batch

    def _weighted(self, places: Sequence[tuple[Dataset, int, int | None]], name: str = "") -> GlobalBatch:
        """Build a batch from each sample's dataset, index and epoch."""
        samples = LazySamples([lazy_sample(*place) for place in places])
        batch = GlobalBatch.weighted(samples, self._config.loss.reduction, self._config.micro_batch_size, name)
        return replace(batch, datasets=[dataset for dataset, _, _ in places])


class TrainingLoader(Loader):
    """Loads training batches in an order that depends on the seed, never on the run's length.

    The loader stores no position in the data, and gets the current step from `steps_done`.
    """

    def __init__(
        self, mixture: Mixture, config: ModelConfig, monitor: MaskMonitor, steps_done: Callable[[], int]
    ) -> None:
        super().__init__(config, monitor)
        self.mixture = mixture
        self._steps_done = steps_done
        self._starts = np.cumsum([0, *map(len, mixture.datasets)])
        self._permutation = lru_cache(maxsize=2 * len(mixture.datasets))(self._compute_permutation)
        available = int(self._starts[-1])
        batch_size = config.global_batch_size
        self.samples_per_epoch = available - available % batch_size if mixture.drop_last else available
        if not self.samples_per_epoch:
            raise IsotronError(
                f"model.data.train_ds.drop_last leaves nothing: there are {available} samples, "
                f"and model.global_batch_size is {batch_size}."
            )
        everything = (lazy_sample(each, index, 0) for each in mixture.datasets for index in range(len(each)))
        monitor.require_supervision(everything, "the training data", mixture.datasets[0])
        for dataset in mixture.datasets:
            monitor.review(dataset)

    def __len__(self) -> int:
        """Return the number of steps in an epoch."""
        return math.ceil(self.samples_per_epoch / self._config.global_batch_size)

    def indices(self) -> range:
        """Return the remaining steps of the current epoch."""
        first = self._steps_done()
        return range(first, (first // len(self) + 1) * len(self))

    def has_batch(self, index: int) -> bool:
        return True  # One epoch follows another.

    def batch(self, index: int) -> GlobalBatch:
        epoch, step = divmod(index, len(self))
        start = step * self._config.global_batch_size
        stop = min(start + self._config.global_batch_size, self.samples_per_epoch)
        return self._weighted(self._places(epoch * self._starts[-1] + np.arange(start, stop)))

    def longest_samples(self) -> list[LazySample]:
        return [lazy_sample(each, each.longest(len(each)), 0) for each in self.mixture.datasets]

    def consumed_samples(self, steps: int) -> int:
        epochs, rest = divmod(steps, len(self))
        return epochs * self.samples_per_epoch + rest * self._config.global_batch_size

    def _places(self, positions: np.ndarray) -> list[tuple[Dataset, int, int]]:
        """Return the dataset, the sample's index in it and that dataset's epoch, for each position in the run."""
        datasets = self.mixture.datasets
        weights = self.mixture.weights
        if weights is None:
            epochs, indices = self._shuffled(positions, int(self._starts[-1]), "all")
            sources = np.searchsorted(self._starts, indices, "right") - 1
            indices -= self._starts[sources]
        else:  # Each dataset runs through its own epochs, at a rate set by its weight.
            sources, supplied = blend_at(positions, np.array(weights) / sum(weights))
            epochs = np.zeros_like(positions)
            indices = np.zeros_like(positions)
            for source in np.unique(sources).tolist():
                own = sources == source
                epochs[own], indices[own] = self._shuffled(supplied[own], len(datasets[source]), source)
        return list(zip([datasets[each] for each in sources.tolist()], indices.tolist(), epochs.tolist(), strict=True))

    def _shuffled(self, positions: np.ndarray, size: int, source: object) -> tuple[np.ndarray, np.ndarray]:
        epochs, indices = np.divmod(positions, size)
        if self.mixture.shuffle:
            for epoch in np.unique(epochs).tolist():
                within = epochs == epoch
                indices[within] = self._permutation(size, source, epoch)[indices[within]]
        return epochs, indices

    def _compute_permutation(self, size: int, source: object, epoch: int) -> np.ndarray:
        # NumPy guarantees that RandomState's stream never changes, which resuming relies on.
        return np.random.RandomState(derive_seed(self._config.seed, "order", source, epoch) % 2**32).permutation(size)


class EvaluationLoader(Loader):
    """Makes one unshuffled pass over each dataset. The limit and drop_last select samples from each separately."""

    def __init__(self, mixture: Mixture, config: ModelConfig, monitor: MaskMonitor, limit: float) -> None:
        super().__init__(config, monitor)
        self._datasets = dict(zip(mixture.names or _distinct_names(mixture), mixture.datasets, strict=True))
        self._scored: dict[str, int] = {}
        self.dropped: dict[str, int] = {}
        for name, dataset in self._datasets.items():
            self._scored[name], self.dropped[name] = self._choose(dataset, limit)
            scored = (lazy_sample(dataset, index, None) for index in range(self._scored[name]))
            monitor.require_supervision(scored, f"the evaluated part of {dataset.name}", dataset)
            monitor.review(dataset)
        size = config.global_batch_size
        self._starts = [(name, start) for name, count in self._scored.items() for start in range(0, count, size)]

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def num_samples(self) -> int:
        return sum(self._scored.values())

    def batch(self, index: int) -> GlobalBatch:
        name, start = self._starts[index]
        rows = range(start, min(start + self._config.global_batch_size, self._scored[name]))
        batch = self._weighted([(self._datasets[name], row, None) for row in rows], name)
        return replace(batch, is_for_evaluation=True)

    def longest_samples(self) -> list[LazySample]:
        return [lazy_sample(each, each.longest(self._scored[name]), None) for name, each in self._datasets.items()]

    @cached_property
    def fingerprint(self) -> str:
        parts = [(each.fingerprint(), self._scored[name]) for name, each in self._datasets.items()]
        return f"{derive_seed(0, *parts):x}"

    def _choose(self, dataset: Dataset, limit: float) -> tuple[int, int]:
        """Return how many leading samples are scored, and how many more drop_last leaves out."""
        batch_size = self._config.global_batch_size
        allowed = limit * batch_size if isinstance(limit, int) else max(1, round(limit * len(dataset)))
        count = min(allowed, len(dataset))
        dropped = count % batch_size if self._config.data.validation_drop_last else 0
        if dropped == count:
            raise IsotronError(
                f"model.data.validation_drop_last=true leaves nothing of {dataset.name}: {count} samples do "
                f"not fill a global batch of {batch_size}. Set it to false, or lower model.global_batch_size."
            )
        return count - dropped, dropped


def _distinct_names(mixture: Mixture) -> list[str]:
    stems = [Path(dataset.name.removesuffix(HELD_OUT)).stem for dataset in mixture.datasets]
    return stems if len(set(stems)) == len(stems) else [f"{stem}_{i}" for i, stem in enumerate(stems)]


def blend_at(positions: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the source at each of the `positions` of an even blend, and how many samples it has supplied before.

    A source's k-th sample is due at time (k + 0.5) / share, and the blend is all samples in order of time. The blend
    never deviates from the shares by more than a sample per source, so the search can start just short of its goal.
    """
    rows = np.arange(len(positions))
    supplied = np.floor(np.maximum(positions - len(shares), 0)[:, None] * shares + 0.5).astype(np.int64)
    while True:
        sources = np.argmin((supplied + 0.5) / shares, axis=1)
        is_short = supplied.sum(axis=1) < positions
        if not is_short.any():
            return sources, supplied[rows, sources]
        supplied[rows, sources] += is_short


class Prefetcher:
    """Prepares the next batch while this one trains. One thread serves all loaders, so no two read at once."""

    def __init__(self, prepare: Callable[[GlobalBatch], GlobalBatch]) -> None:
        self._prepare = prepare
        self._thread = ThreadPoolExecutor(1, "isotron-prefetch")
        self._ahead: dict[Loader, tuple[int, Future[GlobalBatch]]] = {}
        self.asked_at = time.perf_counter()
        """The time of the latest request. The time from then until the batch arrives is spent waiting for data."""

    def get(self, loader: Loader, index: int) -> GlobalBatch:
        self.asked_at = time.perf_counter()
        expected, future = self._ahead.pop(loader, (None, None))
        if future is None or expected != index:
            future = self._thread.submit(self._load, loader, index)
        if loader.has_batch(index + 1):
            self._ahead[loader] = index + 1, self._thread.submit(self._load, loader, index + 1)
        # Errors and warnings surface here, at their own step, and never for an unused batch.
        return loader.observed(future.result())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._ahead.clear()

    def _load(self, loader: Loader, index: int) -> GlobalBatch:
        return self._prepare(loader.batch(index))


class PrefetchedLoader:
    def __init__(self, loader: Loader, prefetcher: Prefetcher) -> None:
        self._loader = loader
        self._prefetcher = prefetcher

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[GlobalBatch]:
        for index in self._loader.indices():
            yield self._prefetcher.get(self._loader, index)
