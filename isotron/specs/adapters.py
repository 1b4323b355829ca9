"""Chooses the shape of a run's LoRA adapters, and the tokens whose embedding rows they train."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from isotron.configs.architecture import Architecture
from isotron.configs.job import BAD_CONFIG
from isotron.configs.model import ModelConfig
from isotron.configs.peft import LoraConfig, LoraTuning
from isotron.convert.source import ModelSource
from isotron.convert.stored import OUTPUT_LAYER, WORD_EMBEDDINGS
from isotron.convert.vocabulary import TYING_KEYS
from isotron.data.text.tokenizer import Tokenizer, stop_ids
from isotron.errors import IsotronError, did_you_mean, first_few, printable, raise_problems
from isotron.specs.new_tokens import NewTokens
from isotron.specs.untrained_tokens import unlearnt_tokens

A = TypeVar("A", bound=Architecture)

_TUNING = "model.peft.lora_tuning"


def with_keys_of_adapters(base: A, adapted: A) -> A:
    """Apply to the base's architecture what its adapters change: the vocabulary, its tying, and a reward head."""
    keys = ["vocab_size", *(key for key in TYING_KEYS if not getattr(adapted, key, True))]
    if getattr(adapted, "reward_head", False):
        keys += ["reward_head", "reward_position", "reward_pad_token_id"]
    return replace(base, **{key: getattr(adapted, key) for key in keys})


def with_tuning(config: ModelConfig, **changes: Any) -> ModelConfig:
    """Change keys under `model.peft.lora_tuning`."""
    return replace(config, peft=replace(config.peft, lora_tuning=replace(config.peft.lora_tuning, **changes)))


def with_trained_rows(config: ModelConfig, ids: Iterable[int]) -> ModelConfig:
    """Add ids to `trainable_tokens`."""
    return with_tuning(
        config, trainable_tokens=tuple(sorted({*config.peft.lora_tuning.filled().trainable_tokens, *ids}))
    )


def with_adapter_defaults(
    config: ModelConfig,
    architecture: Architecture,
    base: ModelSource[Any] | None,
    adapters: ModelSource[Any] | None,
    new: NewTokens,
) -> ModelConfig:
    """Fill in the null keys under `lora_tuning` that need no weights, from the restored adapters or by default.

    The rows that the embeddings have grown by are always trained, because only the adapters can store them.
    """
    if base is None and adapters is None and config.peft.lora_tuning.trainable_tokens is None:
        config = with_tuning(config, trainable_tokens=())
    given = config.peft.lora_tuning
    if (highest := max(given.filled().trainable_tokens, default=0)) >= (size := architecture.vocab_size):
        raise IsotronError(f"{_TUNING}.trainable_tokens has the id {highest}, but the model has {size} tokens.")
    if given.trainable_tokens is not None and new.pieces:
        config = with_trained_rows(config, new.pieces)
    if adapters is None:
        lora = given.filled_for(architecture)
        return with_tuning(config, adapter_dim=lora.adapter_dim, target_modules=lora.target_modules)
    saved = adapters.lora
    assert saved is not None
    keys = ("adapter_dim", "target_modules", "layer_selection")
    changes = {key: getattr(saved, key) for key in keys if getattr(given, key) is None}
    if given.trainable_tokens is None:
        changes["trainable_tokens"] = tuple(sorted({*saved.trainable_tokens, *new.ids}))
    if given.alpha is None and saved.scale != 1:
        changes["alpha"] = saved.alpha
    depth = max(stack.num_layers for stack in adapters.architecture.stacks().values())
    problems = [
        f"They have {key} {_shown(saved, key)}, but {_TUNING} gives {_shown(given, key)}. Leave that key null."
        for key in _contradicted(given, saved, depth, set(new.ids))
    ]
    raise_problems(f"Cannot go on with the adapters in {adapters.name}", problems)
    return with_tuning(config, **changes)


def _contradicted(given: LoraTuning, saved: LoraConfig, depth: int, new_ids: set[int]) -> list[str]:
    """List the keys that the user has set to something other than what the saved adapters have."""
    lora = given.filled()
    agrees = {
        "adapter_dim": lora.adapter_dim == saved.adapter_dim,
        "alpha": math.isclose(given.alpha or 0, saved.alpha or saved.adapter_dim),
        "target_modules": lora.module_names == saved.module_names,
        "layer_selection": all(lora.adapts_layer(each) == saved.adapts_layer(each) for each in range(1, depth + 1)),
        "trainable_tokens": set(lora.trainable_tokens) - new_ids == set(saved.trainable_tokens) - new_ids,
    }
    return [key for key, is_same in agrees.items() if getattr(given, key) is not None and not is_same]


def _shown(settings: LoraTuning | LoraConfig, key: str) -> str:
    value = getattr(settings, key)
    if value is None:
        return str(settings.adapter_dim) if key == "alpha" else "null"
    return f"[{', '.join(map(str, value))}]" if isinstance(value, tuple) else str(value)


def with_token_ids(config: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    """Look up the tokens of `trainable_tokens` that are given as text."""
    tokens = config.peft.lora_tuning.trainable_tokens or ()
    vocabulary = tokenizer.backend.get_vocab()
    problems = [
        f"{_TUNING}.trainable_tokens has {token!r}, which is not a token of the vocabulary."
        + did_you_mean(token, tokenizer.backend.get_added_vocab())
        for token in tokens
        if isinstance(token, str) and token not in vocabulary
    ]
    raise_problems(BAD_CONFIG, problems)
    ids = tuple(vocabulary[token] if isinstance(token, str) else token for token in tokens)
    return with_tuning(config, trainable_tokens=ids)


def default_token_ids(
    base: ModelSource[Any], architecture: Architecture, tokenizer: Tokenizer, uses_sentinels: bool
) -> tuple[int, ...]:
    """Choose the tokenizer's added tokens, special or not, that the base never learnt."""
    backend = tokenizer.backend
    unused = set(() if uses_sentinels else tokenizer.sentinel_ids)
    if backend.pad_token is not None and _only_pads(tokenizer):
        unused.add(backend.pad_token_id)
    candidates = {*backend.added_tokens_decoder, *backend.all_special_ids} - unused
    width = next(iter(architecture.stacks().values())).hidden_size
    shape = torch.Size([base.architecture.vocab_size, width])
    weights = base.weights()
    matrices = [weights(WORD_EMBEDDINGS, shape)]
    if architecture.predicts_tokens and base.has_tensor(OUTPUT_LAYER):
        matrices.append(weights(OUTPUT_LAYER, shape))
    return unlearnt_tokens((each for each in candidates if each < matrices[0].shape[0]), matrices)


def _only_pads(tokenizer: Tokenizer) -> bool:
    """Tell whether the padding token has no other use. Many tokenizers pad with EOS or with a chat's end marker."""
    backend = tokenizer.backend
    return backend.pad_token_id not in stop_ids(tokenizer) and backend.pad_token not in str(backend.chat_template or "")


def describe_adapters(lora: LoraConfig, tokenizer: Tokenizer) -> str:
    """Describe the adapters in a line for the run's log."""
    note = f"LoRA: rank {lora.adapter_dim}, target_modules [{', '.join(lora.target_modules)}]"
    names = [printable(tokenizer.backend.convert_ids_to_tokens(each) or each) for each in lora.trainable_tokens]
    return f"{note}, and the rows of the tokens {first_few(names, 4)}" if names else note
