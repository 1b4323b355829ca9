"""Whether two architectures compute the same."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from isotron.configs.architecture.bert import BertArchitecture
from isotron.configs.architecture.gpt import GPTArchitecture
from isotron.configs.section import flatten


def differences(ours: Any, theirs: Any) -> list[str]:
    """Each of our keys, with its value, that the other does not have so."""
    own, other = (flatten(asdict(each), "model") for each in (ours, theirs))
    for key in _keys_without_effect(ours, theirs):
        own.pop(f"model.{key}", None)
    return [f"{key}={value}" for key, value in own.items() if other.get(key) != value]


def _keys_without_effect(ours: Any, theirs: Any) -> Iterator[str]:
    """Those in which the two architectures may differ, and still compute the same."""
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
