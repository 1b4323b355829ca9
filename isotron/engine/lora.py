"""Low-rank adapters beside megatron-core's linear layers, split over tensor ranks as those layers are."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.functional import dropout, linear

from isotron.configs.peft import LoraConfig
from isotron.engine import mcore


def add_adapters(chunk: nn.Module, config: LoraConfig, group: ProcessGroup) -> None:
    """Freezes the language model's own weights. A projector, a tower or a reward head stays as it is."""
    for name, parameter in chunk.named_parameters():
        if not name.startswith(("projector.", "vision_tower.", "reward_head.")):
            parameter.requires_grad_(False)
    for layer in chunk.modules():
        if isinstance(layer, mcore.TransformerLayer) and config.adapts_layer(layer.layer_number):
            for name, module in layer.named_modules():
                if name in config.module_names:
                    _adapt(module, config, group)


def _adapt(module: Any, config: LoraConfig, group: ProcessGroup) -> None:
    outputs, inputs = module.weight.shape
    module.lora_a = nn.Parameter(torch.empty(config.adapter_dim, inputs))
    module.lora_b = nn.Parameter(torch.empty(outputs, config.adapter_dim))
    # The matrix that every rank holds whole sees only that rank's part of a split sequence.
    whole = module.lora_a if mcore.splits_outputs(module) else module.lora_b
    whole.sequence_parallel = module.config.sequence_parallel
    module.register_forward_hook(partial(_add_update, config, group))


def _add_update(
    config: LoraConfig, group: ProcessGroup, module: Any, inputs: tuple[Tensor], result: tuple[Tensor, Any]
) -> Any:
    """Ranks exchange the narrow tensor between the two matrices."""
    ranks, splits_sequence = mcore.tensor_parallel, module.config.sequence_parallel
    narrow = linear(inputs[0], module.lora_a) * config.scale
    if mcore.splits_outputs(module):
        exchange = (
            ranks.gather_from_sequence_parallel_region
            if splits_sequence
            else ranks.copy_to_tensor_model_parallel_region
        )
    elif splits_sequence:
        exchange = ranks.reduce_scatter_to_sequence_parallel_region
    else:
        exchange = ranks.reduce_from_tensor_model_parallel_region
    update = linear(exchange(narrow, group=group), module.lora_b)
    if module.training and config.adapter_dropout:
        differs_by_rank = splits_sequence or mcore.splits_outputs(module)
        with ranks.get_cuda_rng_tracker().fork() if differs_by_rank else nullcontext():
            update = dropout(update, config.adapter_dropout)
    return result[0] + update, result[1]
