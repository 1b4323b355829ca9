"""Where each local parameter sits in the whole model.

A *whole* tensor has a global name, no vocabulary padding and no trace of the layout. Initial weights,
imported weights and saved models all go through that form.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from isotron.configs.model import Settings
from isotron.configs.peft import is_adapter
from isotron.engine import mcore
from isotron.engine.groups import Groups, all_gather, all_gather_objects
from isotron.engine.relative_bias import RelativeBias
from isotron.errors import IsotronError
from isotron.seeding import derive_seed

WeightSource = Callable[[str, torch.Size], Tensor]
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
    """Whether it is the last stage's copy of tied embeddings."""

    @property
    def is_trained(self) -> bool:
        return self.parameter.requires_grad

    def cut(self, whole: Tensor) -> Tensor:
        if whole.shape != self.whole_shape:
            raise IsotronError(
                f"The weight {self.name} has shape {tuple(whole.shape)}, but the config makes it "
                f"{tuple(self.whole_shape)}. The config and the weights do not belong together."
            )
        if self.dim is None:
            return whole
        size = self.group.size()
        if self.is_padded:
            padding = len(self.parameter) * size - len(whole)
            whole = torch.cat([whole, whole.new_zeros(padding, *whole.shape[1:])])
        pieces = whole.chunk(size * self.parts, self.dim)[self.group.rank() :: size]
        return torch.cat(pieces, self.dim)

    def unrounded(self, source: WeightSource) -> Tensor:
        """The parameter in fp32, with the digits that `source` had wherever it has not changed since."""
        rounded = self.parameter.detach()
        if rounded.dtype == torch.float32:
            return rounded
        try:
            exact = self.cut(source(self.name, self.whole_shape)).to(rounded.device, torch.float32)
        except FileNotFoundError:  # The source is gone, and these weights may be the only copy.
            return rounded.float()
        return torch.where(exact.to(rounded.dtype) == rounded, exact, rounded)

    def join(self, local: Tensor) -> Tensor:
        """The inverse of `cut`. All tensor ranks must call it together."""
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
            parts = 2 if path.endswith("mlp.linear_fc1") and modules[path].config.gated_linear_unit else 1
            is_copy = getattr(parameter, "shared", False)
            name = WORD_EMBEDDINGS if is_copy else _global_name(local_name, modules)
            shards.append(Shard(name, parameter, torch.Size(shape), group, dim, parts, is_padded, is_copy))
    return shards


def has_vocabulary_rows(name: str) -> bool:
    return name.rpartition(".")[0].endswith(("word_embeddings", "output_layer"))


def _split_dimension(module: nn.Module, attribute: str) -> int | None:
    if mcore.splits_outputs(module):
        return None if attribute == "lora_a" else 0
    splits_columns = mcore.splits_inputs(module) or isinstance(module, RelativeBias)
    return 1 if splits_columns and attribute in ("weight", "lora_a") else None


def _global_name(local_name: str, modules: dict[str, nn.Module]) -> str:
    """Each pipeline stage numbers its layers from 0."""
    match = re.match(r"(.*layers\.)\d+", local_name)
    if match is None or not isinstance(layer := modules[match[0]], mcore.TransformerLayer):
        return local_name
    return f"{match[1]}{layer.layer_number - 1}{local_name[match.end() :]}"


def random_weights(settings: Settings, num_layers: int) -> WeightSource:
    """Megatron's initialisation, with each tensor drawn from a stream of its own name."""

    def spread(name: str, shape: torch.Size) -> float:
        if is_adapter(name):
            lora = settings.peft.lora_tuning
            method = lora.column_init_method if name.endswith("a") else lora.row_init_method
            return {"xavier": (2 / sum(shape)) ** 0.5, "normal": 0.2, "zero": 0.0}[method]
        feeds_residual = name.endswith(("linear_proj.weight", "mlp.linear_fc2.weight"))
        return settings.init_method_std / ((2 * num_layers) ** 0.5 if feeds_residual else 1)

    def draw(name: str, shape: torch.Size) -> Tensor:
        if name.endswith("bias"):
            return torch.zeros(shape)
        if len(shape) == 1:
            return torch.ones(shape)
        generator = torch.Generator().manual_seed(derive_seed(settings.seed, "weights", name))
        return torch.randn(shape, generator=generator) * spread(name, shape)

    return draw


def gather_whole(
    shards: Sequence[Shard], local_value: Callable[[Shard], Tensor], groups: Groups, device: torch.device
) -> dict[str, Tensor]:
    """The whole fp32 tensors, in host memory on rank 0 and nowhere else. All ranks must call it together."""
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
