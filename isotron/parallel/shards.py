"""Where each local parameter sits in the whole model.

A *whole* tensor has a global name, no vocabulary padding and no trace of the layout. Initial weights,
imported weights and saved models all go through that form.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from isotron.convert.lazy import Box, LazyTensor, Piece
from isotron.convert.source import has_vocabulary_rows
from isotron.errors import IsotronError
from isotron.nn.experts import GroupedLinear
from isotron.nn.norms import NormAcrossHeads
from isotron.nn.positions import RelativeBias
from isotron.parallel import mcore
from isotron.parallel.groups import Groups, all_gather, all_gather_objects

WeightSource = Callable[[str, torch.Size], LazyTensor]
"""Gives the whole tensor of a name. It is told the shape that is expected."""

WORD_EMBEDDINGS = "embedding.word_embeddings.weight"


@dataclass(frozen=True, eq=False)
class Shard:
    name: str
    parameter: nn.Parameter
    whole_shape: torch.Size
    group: ProcessGroup
    dim: int | None
    """The dimension that is split over the tensor ranks."""
    parts: int
    """How many equal parts of that dimension are each split: two for a gated MLP's gate and value."""
    is_padded: bool
    """Whether its rows are the vocabulary, followed by padding."""
    is_copy: bool
    """Whether it is the last stage's copy of tied embeddings, or of the update of their rows."""
    experts: ProcessGroup | None = None
    """If its first dimension counts experts, the ranks that share those out."""

    @property
    def is_trained(self) -> bool:
        return self.parameter.requires_grad

    def replicas(self, groups: Groups) -> ProcessGroup:
        """The ranks that hold this same shard."""
        return groups.replicas if self.experts is None else groups.expert_replicas

    def views(self, flat: Tensor, start: int = 0) -> list[tuple[tuple[int, ...], Tensor]]:
        """Views of `flat`, each after its offsets in the whole tensor. Padding is left out.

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

    def pieces(self, flat: Tensor, start: int = 0) -> list[Piece]:
        return [Piece(offsets, LazyTensor.of(view)) for offsets, view in self.views(flat, start)]

    def read_into(self, flat: Tensor, start: int, whole: LazyTensor) -> None:
        """Reads of `whole` only what `flat` holds."""
        self.require_fit(whole)
        for offsets, view in self.views(flat, start):
            whole.part(offsets, view.shape).copy_to(view)

    def fill(self, whole: LazyTensor) -> None:
        flat = self.parameter.detach().view(-1)
        self.read_into(flat.zero_() if self.is_padded else flat, 0, whole)

    def cut(self, whole: LazyTensor, dtype: torch.dtype | None = None) -> Tensor:
        """A new tensor like the parameter."""
        local = torch.zeros(self.parameter.shape, dtype=dtype or self.parameter.dtype, device=self.parameter.device)
        self.read_into(local.view(-1), 0, whole)
        return local

    def require_fit(self, whole: LazyTensor) -> None:
        if whole.shape != self.whole_shape:
            raise IsotronError(
                f"The weight {self.name} has shape {tuple(whole.shape)}, but the config makes it "
                f"{tuple(self.whole_shape)}. The config and the weights do not belong together."
            )

    def unrounded(self, exact: LazyTensor) -> list[Piece]:
        """The parameter in fp32, with the digits that `exact` has wherever it has not changed since."""
        flat = self.parameter.detach().reshape(-1)
        if flat.dtype in (torch.float32, exact.dtype):
            return [Piece(offsets, tensor.to(torch.float32)) for offsets, tensor in self.pieces(flat)]
        return [Piece(at, _with_digits(view, exact.part(at, view.shape))) for at, view in self.views(flat)]

    def _runs(self) -> list[tuple[int, int, int]]:
        """Along the split dimension: where each part starts here and in the whole, and its length without padding."""
        if self.dim is None:
            return [(0, 0, len(self.parameter))]
        length = self.parameter.shape[self.dim] // self.parts
        starts = [(part * self.group.size() + self.group.rank()) * length for part in range(self.parts)]
        return [(part * length, at, min(length, self.whole_shape[self.dim] - at)) for part, at in enumerate(starts)]

    def join(self, local: Tensor) -> Tensor:
        """The inverse of `cut`, in memory. All tensor and expert ranks must call it together."""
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
            dim = _split_dimension(modules[path], attribute)
            # megatron-core sets these only when it draws the weights itself. The gradient norm relies on them.
            vars(parameter).update(tensor_model_parallel=dim is not None, partition_dim=-1 if dim is None else dim)

            shape = list(parameter.shape)
            is_padded = has_vocabulary_rows(local_name)
            if dim is not None:
                shape[dim] = vocab_size if is_padded else shape[dim] * group.size()
            module = modules[path]
            experts = module.groups.expert if isinstance(module, GroupedLinear) else None
            if experts is not None:
                shape[0] *= experts.size()
            is_gated = path.endswith(("mlp.linear_fc1", "experts.linear_fc1")) and module.config.gated_linear_unit
            parts = 2 if is_gated else 1
            is_copy = getattr(parameter, "shared", False)
            name = _global_name(local_name, modules)
            if is_copy:
                name = name.replace("output_layer", WORD_EMBEDDINGS.removesuffix(".weight"))
            shards.append(Shard(name, parameter, torch.Size(shape), group, dim, parts, is_padded, is_copy, experts))
    return shards


def _split_dimension(module: nn.Module, attribute: str) -> int | None:
    if isinstance(module, GroupedLinear):
        return module.split_dimension(attribute)
    if mcore.splits_outputs(module) or isinstance(module, NormAcrossHeads):
        return None if attribute == "lora_a" else 0
    splits_columns = mcore.splits_inputs(module) or isinstance(module, RelativeBias)
    return 1 if splits_columns and attribute in ("weight", "lora_a") else None


def _global_name(local_name: str, modules: dict[str, nn.Module]) -> str:
    """Each pipeline stage numbers its layers from 0."""
    match = re.match(r"(.*layers\.)\d+", local_name)
    if match is None or not isinstance(layer := modules[match[0]], mcore.TransformerLayer):
        return local_name
    return f"{match[1]}{layer.layer_number - 1}{local_name[match.end() :]}"


def _boxes_between(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """The offsets and shapes that a flat range is made of, in order: a row's end, whole rows, and a row's start."""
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


def _with_digits(rounded: Tensor, exact: LazyTensor) -> LazyTensor:
    def read(box: Box) -> Tensor:
        own = rounded[box]
        try:
            wanted = exact.read(box).to(own.device, torch.float32)
        except IsotronError:  # The source is gone or changed, and these weights may be the only copy.
            return own.float()
        return torch.where(wanted.to(own.dtype) == own, wanted, own)

    return LazyTensor(rounded.shape, torch.float32, read)


def gather_whole(
    shards: Sequence[Shard], local_value: Callable[[Shard], Tensor], groups: Groups, device: torch.device
) -> dict[str, Tensor]:
    """For comparing gradients: the whole fp32 tensors, in host memory on rank 0. All ranks must call it together."""
    originals = [shard for shard in shards if not shard.is_copy]
    collects = groups.replicas.rank() == 0 and groups.tensor.rank() == 0
    whole = {}
    for shard in originals:
        tensor = shard.join(local_value(shard).detach().float())
        if collects:
            whole[shard.name] = tensor.to("cpu", copy=True)
    if not collects:
        return {}

    pipeline = groups.pipeline
    shapes_by_stage = all_gather_objects({name: tensor.shape for name, tensor in whole.items()}, pipeline)
    if pipeline.rank() > 0:
        for tensor in whole.values():
            dist.send(tensor.to(device), group=pipeline, group_dst=0)
        return {}
    for stage, shapes in enumerate(shapes_by_stage[1:], start=1):
        for name, shape in shapes.items():
            received = torch.empty(shape, device=device)
            dist.recv(received, group=pipeline, group_src=stage)
            whole[name] = received.cpu()
    return whole
