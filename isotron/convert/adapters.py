"""Merges low-rank adapters into weights, and converts other libraries' adapters to the form that Isotron trains."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from isotron.configs.architecture import Architecture
from isotron.configs.peft import LoraConfig, target_of
from isotron.convert.lazy import Box, LazyTensor, TensorSlice, assembled
from isotron.errors import IsotronError


class Adapter(NamedTuple):
    """An update of `scale * b @ a` to a weight. For a stack of experts, `a` and `b` are stacks too."""

    a: LazyTensor
    b: LazyTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    def b_for(self, scale: float) -> LazyTensor:
        """Return the `b` that gives the same update under another scale."""
        return self.b.to(torch.float32).times(self.scale / scale)

    def require_fit(self, shape: Sequence[int], name: str) -> None:
        a, b = self.a.shape, self.b.shape
        is_pair = len(a) == len(b) >= 2 and a[:-2] == b[:-2] and b[-1] == self.rank
        if not is_pair or [*b[:-1], a[-1]] != list(shape):
            raise IsotronError(
                f"An adapter does not fit its weight, {name}, of shape {tuple(shape)}. It belongs to another model."
            )


def merged(weight: LazyTensor, adapter: Adapter, name: str) -> LazyTensor:
    adapter.require_fit(weight.shape, name)

    def read(box: Box) -> Tensor:
        *experts, rows, columns = box
        rank = slice(0, adapter.rank)
        a = adapter.a.read((*experts, rank, columns)).float()
        b = adapter.b.read((*experts, rows, rank)).float()
        return weight.read(box).float() + adapter.scale * b @ a

    return LazyTensor(weight.shape, torch.float32, read)


def with_magnitudes(weight: LazyTensor, magnitudes: LazyTensor, dim: int, name: str) -> LazyTensor:
    """Scale each row (`dim` 0) or each column (`dim` 1) to its norm in `magnitudes`, as DoRA does."""
    if magnitudes.shape != (weight.shape[dim],):
        raise IsotronError(f"DoRA's magnitudes do not fit {name}, of shape {tuple(weight.shape)}.")

    @cache
    def factors() -> Tensor:
        squares = torch.zeros(magnitudes.shape, dtype=torch.float64)
        for box in weight.blocks():
            squares[box[dim]] += weight.read(box).square().sum(1 - dim, dtype=torch.float64)
        return (magnitudes.whole() / squares.sqrt()).float()

    return LazyTensor(
        weight.shape, torch.float32, lambda box: weight.read(box) * factors()[box[dim]].unsqueeze(1 - dim)
    )


def with_token_rows(weight: LazyTensor, ids: Sequence[int], update: LazyTensor, name: str) -> LazyTensor:
    """Add `update` to the rows of `ids`, which are in ascending order."""
    if update.shape != (len(ids), weight.shape[1]) or max(ids, default=0) >= weight.shape[0]:
        raise IsotronError(
            f"The trained token rows do not fit {name}, of shape {tuple(weight.shape)}. They belong to another model."
        )

    def read(box: Box) -> Tensor:
        rows, columns = box
        block = weight.read(box).float()
        inside = slice(bisect_left(ids, rows.start), bisect_left(ids, rows.stop))
        if inside.start == inside.stop:
            return block
        return block.index_add(0, torch.tensor(ids[inside]) - rows.start, update.read((inside, columns)).float())

    return LazyTensor(weight.shape, torch.float32, read)


def as_lora(adapters: Mapping[str, Adapter], architecture: Architecture) -> tuple[LoraConfig, dict[str, LazyTensor]]:
    """Convert adapters, given by their modules' names, to one rank and one scale. Narrower ones are zero-padded."""
    rank = max(adapter.rank for adapter in adapters.values())
    scale = next(iter(adapters.values())).scale
    tensors = {}
    for module, adapter in adapters.items():
        tensors[f"{module}.lora_a"] = _padded(adapter.a, -2, rank)
        tensors[f"{module}.lora_b"] = _padded(adapter.b_for(scale), -1, rank)

    layers = sorted({int(module.split(".")[2]) + 1 for module in adapters})
    depth = max(stack.num_layers for stack in architecture.stacks().values())
    config = LoraConfig(
        adapter_dim=rank,
        alpha=scale * rank,
        target_modules=tuple(sorted({target for module in adapters if (target := target_of(module))})),
        layer_selection=None if len(layers) == depth else tuple(layers),
    )
    return config, tensors


def _padded(tensor: LazyTensor, dim: int, size: int) -> LazyTensor:
    """Append zeros along `dim`, up to `size`."""
    shape, padding = list(tensor.shape), list(tensor.shape)
    start = [0] * len(shape)
    shape[dim], padding[dim], start[dim] = size, size - tensor.shape[dim], tensor.shape[dim]
    return assembled(
        shape, [TensorSlice((0,) * len(shape), tensor), TensorSlice(tuple(start), LazyTensor.filled(padding, 0))]
    )
