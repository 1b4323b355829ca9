"""The weights that a model starts from, and those of its reference. Each is read only when a rank asks for it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from isotron.configs.architecture import Architecture, BertArchitecture
from isotron.configs.model import ModelConfig
from isotron.configs.peft import TOKEN_ROWS, is_adapter
from isotron.convert.lazy import LazyTensor
from isotron.convert.saved_model import RandomStart
from isotron.convert.source import ModelSource
from isotron.convert.stored import WORD_EMBEDDINGS, has_vocabulary_rows
from isotron.convert.vocabulary import TYING_KEYS, resized
from isotron.engine.local_model import shards_without_storage
from isotron.losses.objective import has_first_pass
from isotron.nn.initial_weights import random_weights
from isotron.parallel.shards import Shard, WeightSource
from isotron.specs.base import ModelSpec
from isotron.specs.new_tokens import NewTokens

_USUAL_WEIGHT = 0.01
"""The size of the weights that learning rates are chosen for."""
_MEASURED_ROWS = 4096


def initial_weights(spec: ModelSpec[Any]) -> WeightSource:
    """Take each weight from the restored adapters, from its source, or else at random."""
    random = _random_weights(spec, spec.config)
    adapters, new, size = spec.adapters, spec.new_tokens, spec.architecture.vocab_size

    @cache
    def weights_of(source: ModelSource[Any]) -> WeightSource:
        return source.resized_weights(size) if spec.config.peft.lora else _grown(source, new, size)

    def weight(name: str, shape: torch.Size) -> LazyTensor:
        if new.ids and name.endswith(TOKEN_ROWS):
            return LazyTensor(shape, torch.float32, lambda box: row_update(name, shape)[box])
        if adapters and name in adapters.own_tensors:
            own = adapters.own_tensors[name]
            return resized(own, shape[0]) if new.pieces and has_vocabulary_rows(name) else own
        source = None if is_adapter(name) else spec.source_of(name)
        return weights_of(source)(name, shape) if source else random(name, shape)

    @cache
    def row_update(name: str, shape: torch.Size) -> Tensor:
        """Keep what the restored adapters add to their rows, and bring each further row to its first value."""
        trained = spec.network_config.peft.lora_tuning.filled().trainable_tokens
        slots = {token: slot for slot, token in enumerate(trained)}
        update = torch.zeros(shape, dtype=torch.float32)
        if adapters and adapters.lora and name in adapters.own_tensors:
            saved = adapters.own_tensors[name].whole()
            update[[slots[each] for each in adapters.lora.trainable_tokens]] = saved.float()
        if new.pieces and (start := adapters or spec.source_of(WORD_EMBEDDINGS)):
            matrix = f"{name.removesuffix(TOKEN_ROWS)}.weight"
            whole_shape = torch.Size([size, shape[1]])
            ids = list(new.pieces)
            first, frozen = _grown(start, new, size)(matrix, whole_shape), weight(matrix, whole_shape)
            update[[slots[each] for each in ids]] = first.select_rows(ids) - frozen.select_rows(ids)
        return update

    return weight


def row_rate_factors(spec: ModelSpec[Any], shards: Sequence[Shard]) -> dict[str, float]:
    """Return the factor on the learning rate of each update of token rows, by its name, if the job adds tokens.

    A new token starts out unlikely, and small adapters can hardly change that unless its row moves too.
    Adam's steps do not grow with a weight, and many models' embeddings are ten times as large as other weights, or
    more. The factor makes the steps as large, relative to the rows, as they are elsewhere.
    """
    factors = {}
    for shard in shards:
        if spec.new_tokens.ids and shard.name.endswith(TOKEN_ROWS):
            shape = torch.Size([spec.architecture.vocab_size, shard.whole_shape[1]])
            matrix = initial_weights(spec)(f"{shard.name.removesuffix(TOKEN_ROWS)}.weight", shape)
            rows = matrix.rows(0, min(shape[0], _MEASURED_ROWS)).whole().double()
            factors[shard.name] = max(1.0, rows.square().mean().sqrt().item() / _USUAL_WEIGHT)
    return factors


def _grown(source: ModelSource[Any], new: NewTokens, size: int) -> WeightSource:
    """Return a stored model's weights for `size` tokens, with the first rows of those that are new to it."""
    read = source.resized_weights(new.old_size if new.pieces else size)

    def weight(name: str, shape: torch.Size) -> LazyTensor:
        if not has_vocabulary_rows(name):
            return read(name, shape)
        return resized(new.grown(read(name, shape), _generates_with(name, source.architecture)), size)

    return weight


def _generates_with(name: str, architecture: Architecture) -> bool:
    """Tell whether a weight with a row for each token gives the logits of generated text."""
    is_tied = any(getattr(architecture, key, False) for key in TYING_KEYS)
    return not isinstance(architecture, BertArchitecture) and (is_tied or name != WORD_EMBEDDINGS)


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
        size = spec.architecture.vocab_size
        lacks_tokens = reference.architecture.vocab_size < size
        weights = _grown(reference, NewTokens.between(reference, spec.tokenizer) if lacks_tokens else NewTokens(), size)
    return lambda name, shape: LazyTensor.filled(shape, 0) if is_adapter(name) else weights(name, shape)


def is_in_base(spec: ModelSpec[Any], name: str) -> bool:
    """Tell whether a base has the weight, so that a save of adapters can leave it out unless it is trained."""
    is_restored = spec.source_of(name) is not None and not is_adapter(name)
    is_replaced = spec.adapters is not None and name in spec.adapters.own_tensors
    return spec.config.peft.lora is not None and is_restored and not is_replaced
