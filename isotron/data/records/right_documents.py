"""Finds the documents that are right for a query, so that they never count as its negatives."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from isotron.atomic import written_aside
from isotron.data.cache_folder import cache_path, locked
from isotron.data.records.dataset import RecordDataset


def text_key(tokens: np.ndarray) -> int:
    """Hash a text's tokens to a 64-bit integer. Texts that the model cannot tell apart have the same key."""
    digest = hashlib.blake2b(tokens.astype(np.int64).tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class RightDocuments:
    """An index of the queries that have several right documents, by their keys."""

    def __init__(self, pairs: np.ndarray) -> None:
        """Wrap a `[2, pairs]` array of query keys, which are sorted, and document keys."""
        self._queries, self._documents = pairs

    @classmethod
    def cached(cls, datasets: Sequence[RecordDataset], cache_folder: str | None) -> "RightDocuments":
        """Index the datasets together, or load the index that another rank or run built from the same samples."""
        key = ["right documents", [each.fingerprint() for each in datasets]]
        entry = cache_path(cache_folder, key).with_suffix(".npz")  # Unlike .npy, it has a checksum.
        with locked(entry):
            with suppress(Exception), np.load(entry) as stored:  # A damaged archive raises errors of many kinds.
                return cls(stored["pairs"])
            pairs = _pairs_of_repeated_queries(datasets)
            with written_aside(entry) as draft, draft.open("wb") as file:
                np.savez(file, pairs=pairs)
        return cls(pairs)

    def of(self, query: int, own: int) -> np.ndarray:
        """Return the keys of all right documents of a query, given the one in its own row."""
        start, stop = (self._queries.searchsorted(query, side) for side in ("left", "right"))
        return self._documents[start:stop] if start < stop else np.array([own])


def _pairs_of_repeated_queries(datasets: Sequence[RecordDataset]) -> np.ndarray:
    keys = (
        text_key(tokens)
        for dataset in datasets
        for index in np.flatnonzero(dataset.table.column("targets")[dataset.rows]).tolist()
        for tokens in dataset.sequences(index, None)[:2]
    )
    pairs = np.unique(np.fromiter(keys, np.int64).reshape(-1, 2), axis=0)
    _, counts = np.unique(pairs[:, 0], return_counts=True)
    return np.ascontiguousarray(pairs[np.repeat(counts > 1, counts)].T)
