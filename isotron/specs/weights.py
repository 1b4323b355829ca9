"""The weights that a model starts from, and those of its reference. Each is read only when a rank asks for it."""

from dataclasses import replace
from typing import Any

import torch

from isotron.configs.model import ModelConfig
from isotron.configs.peft import is_adapter
from isotron.convert.lazy import LazyTensor
from isotron.convert.saved_model import RandomStart
from isotron.convert.source import ModelSource
from isotron.engine.local_model import shards_without_storage
from isotron.losses.objective import has_first_pass
from isotron.nn.initial_weights import random_weights
from isotron.parallel.shards import WeightSource
from isotron.specs.base import ModelSpec


def initial_weights(spec: ModelSpec[Any]) -> WeightSource:
    """Take each weight from the restored adapters, from its source, or else at random."""
    opened: dict[str | None, WeightSource] = {None: _random_weights(spec, spec.config)}

    def weight(name: str, shape: torch.Size) -> LazyTensor:
        if spec.adapters and name in spec.adapters.own_tensors:
            return spec.adapters.own_tensors[name]
        source = None if is_adapter(name) else spec.source_of(name)
        if source and source.name not in opened:
            opened[source.name] = source.weights()
        return opened[source.name if source else None](name, shape)

    return weight


def _random_weights(spec: ModelSpec[Any], config: ModelConfig) -> WeightSource:
    depth = max(stack.num_layers for stack in spec.architecture.stacks().values())
    size = spec.architecture.vocab_size
    return random_weights(config, depth, lambda: shards_without_storage(spec.build_chunk, spec.network_config, size))


def reference_weights(spec: ModelSpec[Any], is_only_scored: bool = False) -> WeightSource | None:
    """Return the reference's weights, or None if they are the ones that the model starts from.

    A model that is scored as it was restored is compared with the reference that it was trained against.
    """
    reference: ModelSource[Any] | RandomStart | None = spec.reference
    if reference is None and is_only_scored and has_first_pass(spec.objective):
        reference = spec.trained_against
    if reference is None:
        return None
    if isinstance(reference, RandomStart):
        config = replace(spec.config, seed=reference.seed, init_method_std=reference.init_method_std)
        weights = _random_weights(spec, config)
    else:
        weights = reference.weights()
    return lambda name, shape: LazyTensor.filled(shape, 0) if is_adapter(name) else weights(name, shape)


def is_in_base(spec: ModelSpec[Any], name: str) -> bool:
    """Tell whether a base has the weight, so that a save of adapters can leave it out unless it is trained."""
    is_restored = spec.source_of(name) is not None and not is_adapter(name)
    is_replaced = spec.adapters is not None and name in spec.adapters.own_tensors
    return spec.config.peft.lora is not None and is_restored and not is_replaced
