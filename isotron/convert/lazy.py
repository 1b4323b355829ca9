"""Tensors that are read only in the parts that are asked for, so that no process needs room for a whole model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_ELEMENTS = 2**22
"""The number of elements that are read, converted or written at a time."""

Box = tuple[slice, ...]
"""A start and a stop in each dimension."""


def box_at(offsets: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(slice(start, start + size) for start, size in zip(offsets, shape, strict=True))


def shape_of(box: Box) -> torch.Size:
    return torch.Size(side.stop - side.start for side in box)


def shifted(box: Box, offsets: Sequence[int]) -> Box:
    return tuple(slice(side.start + by, side.stop + by) for side, by in zip(box, offsets, strict=True))


@dataclass(frozen=True)
class LazyTensor:
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Box], Tensor]
    """Reads a box. The result may be a view of a file or of a parameter, so do not write to it."""

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tensor.shape, tensor.dtype, tensor.__getitem__)

    @classmethod
    def filled(cls, shape: Sequence[int], value: float) -> "LazyTensor":
        return cls(torch.Size(shape), torch.float32, lambda box: torch.full(shape_of(box), value, dtype=torch.float32))

    @property
    def num_bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def whole(self) -> Tensor:
        return self.read(box_at([0] * len(self.shape), self.shape))

    def blocks(self) -> Iterator[Box]:
        """Yield blocks of whole rows, in order. A stack of large matrices, such as experts, goes matrix by matrix."""
        rows, *rest = self.shape
        if len(rest) > 1 and math.prod(rest) > BLOCK_ELEMENTS:
            for index in range(rows):
                yield from ((slice(index, index + 1), *box) for box in self.at(index).blocks())
            return
        step = max(BLOCK_ELEMENTS // max(math.prod(rest), 1), 1)
        for start in range(0, rows, step):
            yield box_at([start, *[0] * len(rest)], [min(step, rows - start), *rest])

    def part(self, offsets: Sequence[int], shape: Sequence[int]) -> "LazyTensor":
        return LazyTensor(torch.Size(shape), self.dtype, lambda box: self.read(shifted(box, offsets)))

    def rows(self, start: int, count: int) -> "LazyTensor":
        rest = self.shape[1:]
        return self.part([start, *[0] * len(rest)], [count, *rest])

    def select_rows(self, ids: Sequence[int]) -> Tensor:
        """Read the rows of `ids` in fp32, a block at a time."""
        wanted = torch.tensor(ids, dtype=torch.long)
        result = torch.empty(len(ids), *self.shape[1:], dtype=torch.float32)
        for rows, *_ in self.blocks():
            is_inside = (rows.start <= wanted) & (wanted < rows.stop)
            if len(inside := wanted[is_inside]):
                first = int(inside.min())
                result[is_inside] = self.rows(first, int(inside.max()) + 1 - first).whole()[inside - first].float()
        return result

    def at(self, index: int) -> "LazyTensor":
        """Return `tensor[index]`."""
        return LazyTensor(self.shape[1:], self.dtype, lambda box: self.read((slice(index, index + 1), *box))[0])

    def t(self) -> "LazyTensor":
        return LazyTensor(torch.Size(reversed(self.shape)), self.dtype, lambda box: self.read(box[::-1]).t())

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        return LazyTensor(self.shape, dtype, lambda box: self.read(box).to(dtype))

    def times(self, factor: float) -> "LazyTensor":
        return LazyTensor(self.shape, self.dtype, lambda box: self.read(box) * factor)

    def plus(self, term: float) -> "LazyTensor":
        return LazyTensor(self.shape, self.dtype, lambda box: self.read(box) + term)

    def copy_to(self, target: Tensor) -> None:
        for box in self.blocks():
            target[box].copy_(self.read(box))

    def equal(self, other: "LazyTensor") -> bool:
        is_equal = (torch.equal(self.read(box).float().cpu(), other.read(box).float().cpu()) for box in self.blocks())
        return self.shape == other.shape and all(is_equal)


class TensorSlice(NamedTuple):
    """A part of a larger tensor."""

    offsets: tuple[int, ...]
    tensor: LazyTensor


def assembled(shape: Sequence[int], pieces: Sequence[TensorSlice]) -> LazyTensor:
    """Join `pieces`, which must not overlap, into one tensor. They must cover whatever is read."""
    dtype = pieces[0].tensor.dtype if len({piece.tensor.dtype for piece in pieces}) == 1 else torch.float32

    def read(box: Box) -> Tensor:
        overlaps = [(piece, overlap) for piece in pieces if (overlap := _overlap(box, piece))]
        if sum(shape_of(overlap).numel() for _, overlap in overlaps) != shape_of(box).numel():
            raise ValueError(f"The pieces of a tensor of shape {tuple(shape)} do not cover {box}.")
        parts = (piece.tensor.read(shifted(overlap, [-at for at in piece.offsets])) for piece, overlap in overlaps)
        if len(overlaps) == 1:
            return next(parts).to(dtype)
        result = torch.empty(shape_of(box), dtype=dtype)
        for (_, overlap), part in zip(overlaps, parts, strict=True):
            result[shifted(overlap, [-side.start for side in box])] = part.cpu()
        return result

    return LazyTensor(torch.Size(shape), dtype, read)


def stacked_rows(tensors: Sequence[LazyTensor]) -> LazyTensor:
    """Concatenate tensors, like `torch.cat`."""
    rest = tensors[0].shape[1:]
    starts = list(accumulate((tensor.shape[0] for tensor in tensors), initial=0))
    pieces = [TensorSlice((start, *[0] * len(rest)), tensor) for start, tensor in zip(starts, tensors, strict=False)]
    return assembled([starts[-1], *rest], pieces)


def stacked(tensors: Sequence[LazyTensor]) -> LazyTensor:
    """Stack tensors, like `torch.stack`."""
    return stacked_rows([_as_one_row(tensor) for tensor in tensors])


def _as_one_row(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(torch.Size([1, *tensor.shape]), tensor.dtype, lambda box: tensor.read(box[1:])[None])


def stacked_columns(matrices: Sequence[LazyTensor]) -> LazyTensor:
    return stacked_rows([matrix.t() for matrix in matrices]).t()


def _overlap(box: Box, piece: TensorSlice) -> Box | None:
    other = box_at(piece.offsets, piece.tensor.shape)
    sides = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, other, strict=True))
    return sides if all(side.start < side.stop for side in sides) else None
