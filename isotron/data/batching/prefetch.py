"""Prepares the next batch on a thread while this one trains."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.loaders import Loader


class Prefetcher:
    """Loads batches ahead of time. One thread serves all of a model's loaders, so no two read at once."""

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
