"""Maps each of a rank's parameters to its place in the whole model.

A *whole* tensor has a global name, no vocabulary padding and no trace of the layout. Initial weights,
imported weights and saved models all go through that form.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from isotron.convert.lazy import Box, LazyTensor, TensorSlice
from isotron.convert.stored import WORD_EMBEDDINGS, has_vocabulary_rows, require_shape
from isotron.errors import IsotronError
from isotron.parallel import mcore
from isotron.parallel.groups import Groups, all_gather

WeightSource = Callable[[str, torch.Size], LazyTensor]
"""A function from a weight's name and expected shape to the whole tensor."""


@dataclass(frozen=True)
class Sharding:
    """The way in which ranks split a weight."""

    dim: int | None = None
    """The dimension that the tensor ranks split, if any."""
    parts: int = 1
    """The number of equal parts of that dimension that are split separately: two for a gated MLP's gate and value."""
    experts: ProcessGroup | None = None
    """The ranks that split the first dimension, if that counts experts."""


WHOLE = Sharding()


def set_sharding(parameter: Tensor, sharding: Sharding) -> None:
    vars(parameter)["sharding"] = sharding
    if sharding.experts is not None:  # False tells DDP and the optimizer that only the expert's own replicas hold it.
        vars(parameter)["allreduce"] = sharding.experts.size() == 1


def sharding_of(module: nn.Module, name: str) -> Sharding:
    """Return the sharding that was set for a parameter. Without one, only megatron-core's parallel layers are split."""
    if sharding := getattr(getattr(module, name), "sharding", None):
        return sharding
    if mcore.splits_outputs(module):
        return Sharding(dim=0)
    return Sharding(dim=1) if mcore.splits_inputs(module) and name == "weight" else WHOLE


@dataclass(frozen=True, eq=False)
class Shard:
    """A rank's part of one weight. `dim`, `parts` and `experts` are its `Sharding`."""

    name: str
    parameter: nn.Parameter
    whole_shape: torch.Size
    group: ProcessGroup
    dim: int | None
    parts: int
    is_padded: bool
    """True if its rows are the vocabulary, followed by padding."""
    is_copy: bool
    """True for the last stage's copy of tied embeddings, or of the update of their rows."""
    experts: ProcessGroup | None = None

    @property
    def is_trained(self) -> bool:
        return self.parameter.requires_grad

    def replicas(self, groups: Groups) -> ProcessGroup:
        """Return the ranks that hold this same shard."""
        return groups.replicas if self.experts is None else groups.expert_replicas

    def views(self, flat: Tensor, start: int = 0) -> list[tuple[tuple[int, ...], Tensor]]:
        """Cut `flat` into views, each paired with its offsets in the whole tensor. Padding is left out.

        `flat` holds the flattened parameter, or a tensor like it, from `start` on.
        """
        views: list[tuple[tuple[int, ...], Tensor]] = []
        if not flat.numel():
            return views
        boxes = list(_boxes_between(self.parameter.shape, start, start + flat.numel()))
        for (offsets, shape), numbers in zip(boxes, flat.split([math.prod(shape) for _, shape in boxes]), strict=True):
            dim = self.dim or 0
            for local_start, whole_start, length in self._runs():
                first = max(local_start, offsets[dim])
                stop = min(local_start + length, offsets[dim] + shape[dim])
                if first < stop:
                    at = [*offsets[:dim], first - local_start + whole_start, *offsets[dim + 1 :]]
                    at[0] += 0 if self.experts is None else self.experts.rank() * len(self.parameter)
                    views.append((tuple(at), numbers.view(shape).narrow(dim, first - offsets[dim], stop - first)))
        return views

    def pieces(self, flat: Tensor, start: int = 0) -> list[TensorSlice]:
        return [TensorSlice(offsets, LazyTensor.of(view)) for offsets, view in self.views(flat, start)]

    def read_into(self, flat: Tensor, start: int, whole: LazyTensor) -> None:
        """Fill `flat`, reading only the part of `whole` that it holds."""
        require_shape(self.name, whole, self.whole_shape)
        for offsets, view in self.views(flat, start):
            whole.part(offsets, view.shape).copy_to(view)

    def fill(self, whole: LazyTensor) -> None:
        flat = self.parameter.detach().view(-1)
        self.read_into(flat.zero_() if self.is_padded else flat, 0, whole)

    def cut(self, whole: LazyTensor, dtype: torch.dtype | None = None) -> Tensor:
        """Read this rank's part of `whole` into a new tensor that is shaped like the parameter."""
        local = torch.zeros(self.parameter.shape, dtype=dtype or self.parameter.dtype, device=self.parameter.device)
        self.read_into(local.view(-1), 0, whole)
        return local

    def unrounded(self, exact: LazyTensor) -> list[TensorSlice]:
        """Return the parameter in fp32. Entries that still equal `exact` after rounding get its full precision."""
        flat = self.parameter.detach().reshape(-1)
        if flat.dtype in (torch.float32, exact.dtype):
            return [TensorSlice(offsets, tensor.to(torch.float32)) for offsets, tensor in self.pieces(flat)]
        return [TensorSlice(at, _at_full_precision(view, exact.part(at, view.shape))) for at, view in self.views(flat)]

    def _runs(self) -> list[tuple[int, int, int]]:
        """List each part's local start, start in the whole, and unpadded length, along the split dimension."""
        if self.dim is None:
            return [(0, 0, len(self.parameter))]
        length = self.parameter.shape[self.dim] // self.parts
        starts = [(part * self.group.size() + self.group.rank()) * length for part in range(self.parts)]
        return [(part * length, at, min(length, self.whole_shape[self.dim] - at)) for part, at in enumerate(starts)]

    def join(self, local: Tensor) -> Tensor:
        """Gather the whole tensor in memory, undoing `cut`. All tensor and expert ranks must call it together."""
        if self.experts is not None:
            local = torch.cat(all_gather(local, self.experts))
        if self.dim is None:
            return local
        by_rank = [piece.chunk(self.parts, self.dim) for piece in all_gather(local, self.group)]
        whole = torch.cat([pieces[part] for part in range(self.parts) for pieces in by_rank], self.dim)
        return whole[: self.whole_shape[0]]


def find_shards(chunks: Iterable[nn.Module], vocab_size: int, group: ProcessGroup) -> list[Shard]:
    shards = []
    for chunk in chunks:
        modules = dict(chunk.named_modules())
        for local_name, parameter in chunk.named_parameters():
            path, _, attribute = local_name.rpartition(".")
            sharding = sharding_of(modules[path], attribute)
            dim, experts = sharding.dim, sharding.experts
            # megatron-core sets these only when it initializes the weights itself. The gradient norm relies on them.
            vars(parameter).update(tensor_model_parallel=dim is not None, partition_dim=-1 if dim is None else dim)

            shape = list(parameter.shape)
            is_padded = has_vocabulary_rows(local_name)
            if dim is not None:
                shape[dim] = vocab_size if is_padded else shape[dim] * group.size()
            if experts is not None:
                shape[0] *= experts.size()
            is_copy = getattr(parameter, "shared", False)
            name = _global_name(local_name, modules)
            if is_copy:
                name = name.replace("output_layer", WORD_EMBEDDINGS.removesuffix(".weight"))
            shards.append(
                Shard(name, parameter, torch.Size(shape), group, dim, sharding.parts, is_padded, is_copy, experts)
            )
    return shards


def _global_name(local_name: str, modules: dict[str, nn.Module]) -> str:
    """Put the layer's number in the whole model into a name. Each pipeline stage numbers its own layers from 0."""
    match = re.match(r"(.*layers\.)\d+", local_name)
    if match is None or not isinstance(layer := modules[match[0]], mcore.TransformerLayer):
        return local_name
    return f"{match[1]}{layer.layer_number - 1}{local_name[match.end() :]}"


def _boxes_between(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """Cut a flat range into boxes, as offsets and shapes: the end of a row, whole rows, and the start of a row."""
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and (rows := (stop - start) // row):
            yield [index, *[0] * len(shape[1:])], [rows, *shape[1:]]
            start += rows * row
            continue
        end = min(stop - index * row, row)
        for offsets, sizes in _boxes_between(shape[1:], within, end):
            yield [index, *offsets], [1, *sizes]
        start = index * row + end


def _at_full_precision(rounded: Tensor, exact: LazyTensor) -> LazyTensor:
    def read(box: Box) -> Tensor:
        own = rounded[box]
        try:
            wanted = exact.read(box).to(own.device, torch.float32)
        except IsotronError:  # The source is gone or changed, and these weights may be the only copy.
            return own.float()
        return torch.where(wanted.to(own.dtype) == own, wanted, own)

    return LazyTensor(rounded.shape, torch.float32, read)
