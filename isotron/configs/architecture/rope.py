"""The kinds of `model.rope_scaling`, under transformers' names."""

from collections.abc import Iterator, Mapping
from typing import Any

ORIGINAL_LENGTH = "original_max_position_embeddings"
ROPE_SCALING_KEYS = {
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH}, set()),
    "yarn": (
        {"factor", ORIGINAL_LENGTH},
        {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    ),
    "longrope": ({"short_factor", "long_factor", ORIGINAL_LENGTH}, {"factor", "attention_factor"}),
}
"""Each kind's required and optional keys."""


def rope_scaling_problems(scaling: Mapping[str, Any], turned_channels: int) -> Iterator[str]:
    scaling = dict(scaling)
    kind = str(scaling.pop("rope_type", None))
    if kind not in ROPE_SCALING_KEYS:
        # The other kinds change with the longest sequence in a batch, and so with how it is split.
        yield f"model.rope_scaling.rope_type is {kind!r}, but should be linear, llama3, yarn or longrope."
        return
    required, optional = ROPE_SCALING_KEYS[kind]
    pairs = turned_channels // 2
    for key in sorted(required - set(scaling)):
        yield f"model.rope_scaling.{key} is needed for {kind} scaling."
    for key, value in scaling.items():
        if key not in required | optional:
            yield f"model.rope_scaling.{key} is not a key of {kind} scaling."
        elif key in ("short_factor", "long_factor"):
            if not (isinstance(value, list | tuple) and len(value) == pairs and all(map(_is_positive, value))):
                yield f"model.rope_scaling.{key} should be a list of {pairs} positive numbers, one for each pair."
        elif not _is_number(value):
            yield f"model.rope_scaling.{key} is {value!r}, but should be a number."
        elif key == ORIGINAL_LENGTH and (value < 1 or value % 1):
            yield f"model.rope_scaling.{key} is {value!r}, but should be a whole number of tokens."
        elif key == "factor" and not _is_positive(value):
            yield f"model.rope_scaling.{key} is {value!r}, but should be above 0."


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)
