"""Compares an architecture with another, or with the keys that a user has set."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from isotron.configs.architecture.bert import BertArchitecture
from isotron.configs.architecture.gpt import LAYER_PATTERNS, GPTArchitecture
from isotron.configs.section import Section, flatten

TANH_FORMS = {"gelu": "gelu-tanh", "geglu": "geglu-tanh"}


def conflicts(requested: Mapping[str, Any], restored: Section, prefix: str = "model") -> Iterator[str]:
    """Describe each architecture key that the user has set and the restored model contradicts."""
    actual = flatten(asdict(restored), prefix)
    has_position_limit = isinstance(restored, BertArchitecture) or getattr(restored, "has_learned_positions", True)
    for key, value in flatten(requested, prefix).items():
        if key == "model.max_position_embeddings" and not has_position_limit:
            continue  # A GPT's or a T5's computed positions have no limit.
        if key.endswith(".activation") and value in TANH_FORMS and actual.get(key) == TANH_FORMS[value]:
            continue  # NeMo has one name for both forms.
        name = key.removeprefix("model.")
        is_pattern = name in LAYER_PATTERNS and isinstance(restored, GPTArchitecture)
        if is_pattern and replace(restored, **{name: value}) == restored:
            continue  # The period marks the same layers.
        if _as_tuple(actual.get(key)) != _as_tuple(value):
            hint = " To grow it, set model.tokenizer.add_tokens." if name == "vocab_size" else ""
            yield f"{key} is {value!r}, but the restored model has {actual.get(key)!r}. Leave it null.{hint}"


def differences(ours: Any, theirs: Any) -> list[str]:
    """List as `key=value` each key of `ours` that `theirs` computes differently."""
    own, other = (flatten(asdict(each), "model") for each in (ours, theirs))
    for key in _keys_without_effect(ours, theirs):
        own.pop(f"model.{key}", None)
    return [f"{key}={value}" for key, value in own.items() if other.get(key) != value]


def _keys_without_effect(ours: Any, theirs: Any) -> Iterator[str]:
    """Yield the keys in which the two architectures may differ and still compute the same."""
    yield "model_type"
    yield from ("head.vector_labels", "head.max_seq_length", "head.truncation_method")  # These are about the data.
    if not ours.has_learned_positions:
        yield "max_position_embeddings"
    if isinstance(ours, BertArchitecture) and not ours.add_lm_head:
        yield "lm_head_activation"
    if not isinstance(ours, GPTArchitecture):
        return
    if ours.bias:  # Then queries, keys and values have a bias anyway.
        yield "qkv_bias"
    if all(layer.has_experts for layer in ours.layers):
        yield "ffn_hidden_size"
    if ours.layers == theirs.layers:
        yield "window_rotary_base"
    usual_scale = ours.kv_channels**-0.5
    if (ours.softmax_scale or usual_scale) == (theirs.softmax_scale or usual_scale):
        yield "softmax_scale"


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
