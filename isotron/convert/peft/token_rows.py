"""Converts peft's `trainable_token_indices`. peft stores the trained rows, and Isotron their change from the base."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from isotron.configs.peft import TOKEN_ROWS
from isotron.convert.lazy import LazyTensor
from isotron.errors import IsotronError

ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
"""The suffix of a module's trained rows in peft's file. In spite of "delta", the tensor holds whole rows."""


@dataclass(frozen=True)
class TrainedRows:
    """The rows that peft has trained in one module."""

    ids: list[int]
    values: Tensor

    def equal(self, other: "TrainedRows") -> bool:
        return self.ids == other.ids and torch.equal(self.values, other.values)


def read_rows(module: str, stored: LazyTensor, indices: object, place: str) -> TrainedRows:
    """Pair a module's stored rows with their ids. `indices` is a list, or a list for each of some modules."""
    if isinstance(indices, dict):
        own = [ids for name, ids in indices.items() if module.endswith(name)]
        indices = next(iter(own or indices.values()), None)  # A tied module follows the embeddings without being named.
    if (
        not isinstance(indices, list)
        or not all(isinstance(each, int) and each >= 0 for each in indices)
        or len(stored.shape) != 2
        or not len(set(indices)) == len(indices) == stored.shape[0]
    ):
        raise IsotronError(
            f"{place} has trained rows for {module}, so its trainable_token_indices should give each a different id."
        )
    return TrainedRows(indices, stored.whole().float())


def as_updates(
    trained: Mapping[str, TrainedRows], matrices: Mapping[str, LazyTensor], place: str
) -> tuple[tuple[int, ...], dict[str, LazyTensor]]:
    """Turn trained rows into updates of `matrices`, by our weights' names. Zeros pad each update to the same ids."""
    ids = sorted({each for rows in trained.values() for each in rows.ids})
    slots = {token: slot for slot, token in enumerate(ids)}
    updates = {}
    for name, matrix in matrices.items():
        update = torch.zeros(len(ids), matrix.shape[1])
        if rows := trained.get(name):
            if ids[-1] >= matrix.shape[0] or rows.values.shape[1] != matrix.shape[1]:
                raise IsotronError(
                    f"The trained token rows of {place} do not fit {name}, of shape {tuple(matrix.shape)}. If tokens "
                    "were added to the base, save the adapters again with peft's save_embedding_layers=True."
                )
            update[[slots[each] for each in rows.ids]] = rows.values - matrix.select_rows(rows.ids)
        updates[name.removesuffix(".weight") + TOKEN_ROWS] = LazyTensor.of(update)
    return tuple(ids), updates
