"""Low-rank adapters beside megatron-core's linear layers, split over tensor ranks as those layers are."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.functional import linear

from isotron.configs.peft import InitMethod, LoraConfig
from isotron.convert.lazy import LazyTensor
from isotron.nn.dropout import Dropout
from isotron.nn.feed_forward import GroupedLinear
from isotron.nn.heads import Head
from isotron.nn.initial_weights import WeightInit, new_weight
from isotron.nn.token_rows import add_token_rows
from isotron.parallel import mcore
from isotron.parallel.shards import Sharding, sharding_of


def add_adapters(chunk: nn.Module, config: LoraConfig, group: ProcessGroup) -> None:
    """Add adapters, and freeze the language model's weights. A projector, a tower or a task's head stays as it is."""
    heads = [f"{module.name}." for module in chunk.children() if isinstance(module, Head)]
    for name, parameter in chunk.named_parameters():
        if not name.startswith(("projector.", "vision_tower.", *heads)):
            parameter.requires_grad_(False)
    for layer in chunk.modules():
        if isinstance(layer, mcore.TransformerLayer) and config.adapts_layer(layer.layer_number):
            for name, module in layer.named_modules():
                if name in config.module_names and isinstance(module, GroupedLinear):
                    module.use_adapter(*_new_matrices(module, config), config.scale)
                elif name in config.module_names:
                    _adapt(module, name, config, group)
    if config.trainable_tokens:
        add_token_rows(chunk, config.trainable_tokens, group)


def _new_matrices(module: Any, config: LoraConfig) -> tuple[nn.Parameter, nn.Parameter]:
    """Create A and B. The one that has the weight's split dimension is split like it, and the other is whole."""
    *experts, outputs, inputs = module.weight.shape
    split = sharding_of(module, "weight")
    whole = Sharding(experts=split.experts)
    of_a, of_b = (whole, split) if split.dim == len(experts) else (split, whole)
    a = new_weight((*experts, config.adapter_dim, inputs), partial(_initialize, config.column_init_method), of_a)
    b = new_weight((*experts, outputs, config.adapter_dim), partial(_initialize, config.row_init_method), of_b)
    return a, b


def _initialize(method: InitMethod, init: WeightInit) -> LazyTensor:
    return init.normal({"xavier": (2 / sum(init.shape)) ** 0.5, "normal": 0.2, "zero": 0.0}[method])


def _adapt(module: Any, name: str, config: LoraConfig, group: ProcessGroup) -> None:
    module.lora_a, module.lora_b = _new_matrices(module, config)
    # The matrix that every rank holds whole sees only that rank's part of a split sequence.
    whole = module.lora_a if mcore.splits_outputs(module) else module.lora_b
    whole.sequence_parallel = module.config.sequence_parallel
    module.adapter_dropout = Dropout(
        config.adapter_dropout,
        splits_sequence=module.config.sequence_parallel and not mcore.splits_outputs(module),
        of_source=name == "cross_attention.linear_kv",
    )
    module.register_forward_hook(partial(_add_update, config, group))


def _add_update(
    config: LoraConfig, group: ProcessGroup, module: Any, inputs: tuple[Tensor], result: tuple[Tensor, Any]
) -> Any:
    """Add the adapter's output, as a forward hook. Ranks exchange only the narrow tensor between its two matrices."""
    ranks = mcore.tensor_parallel
    narrow = linear(inputs[0], module.lora_a) * config.scale
    if module.config.sequence_parallel:
        spread, total = ranks.gather_from_sequence_parallel_region, ranks.reduce_scatter_to_sequence_parallel_region
    else:
        spread, total = ranks.copy_to_tensor_model_parallel_region, ranks.reduce_from_tensor_model_parallel_region
    exchange = spread if mcore.splits_outputs(module) else total
    update = linear(exchange(narrow, group=group), module.lora_b)
    return result[0] + _dropped(module, update, group), result[1]


def _dropped(module: Any, update: Tensor, group: ProcessGroup) -> Tensor:
    dropout = module.adapter_dropout
    if not dropout.is_active or not mcore.splits_outputs(module):
        return dropout(update)
    # In a gated MLP, a rank has its shard of the gates, and then its shard of the values.
    parts = update.chunk(sharding_of(module, "weight").parts, -1)
    width = parts[0].shape[-1]
    return torch.cat([dropout(part, (i * group.size() + group.rank()) * width) for i, part in enumerate(parts)], -1)
