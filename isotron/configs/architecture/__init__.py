"""The shape of each network. A saved model stores these keys, so they are part of its format."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, TypeVar

from isotron.configs.architecture.bert import BertArchitecture, BertHead, BertOptions
from isotron.configs.architecture.common import DERIVED, Architecture, Options, Stack
from isotron.configs.architecture.encoder_decoder import EncoderDecoderArchitecture, EncoderDecoderStack
from isotron.configs.architecture.gpt import LAYER_PATTERNS, ROPE_SCALING_KEYS, GPTArchitecture, GPTOptions, Layer
from isotron.configs.section import Section, flatten, parse_section
from isotron.errors import raise_problems

__all__ = [
    "DERIVED",
    "ROPE_SCALING_KEYS",
    "TANH_FORMS",
    "Architecture",
    "BertArchitecture",
    "BertHead",
    "BertOptions",
    "EncoderDecoderArchitecture",
    "EncoderDecoderStack",
    "GPTArchitecture",
    "GPTOptions",
    "Layer",
    "Options",
    "Stack",
    "conflicts",
    "format_needed",
    "parse_architecture",
]

A = TypeVar("A", bound=Section)


def parse_architecture(schema: type[A], values: Mapping[str, Any], heading: str) -> A:
    problems: list[str] = []
    architecture = parse_section(schema, values, "model", problems)
    raise_problems(heading, problems or list(architecture.problems()))
    return architecture


TANH_FORMS = {"gelu": "gelu-tanh", "geglu": "geglu-tanh"}


def conflicts(requested: Mapping[str, Any], restored: Section, prefix: str = "model") -> Iterator[str]:
    """The architecture keys that the user set, and the restored model contradicts."""
    actual = flatten(asdict(restored), prefix)
    for key, value in flatten(requested, prefix).items():
        if key == "model.max_position_embeddings" and not getattr(restored, "has_learned_positions", True):
            continue  # Computed positions have no end.
        if key.endswith(".activation") and value in TANH_FORMS and actual.get(key) == TANH_FORMS[value]:
            continue  # NeMo has one name for both forms.
        name = key.removeprefix("model.")
        is_pattern = name in LAYER_PATTERNS and isinstance(restored, GPTArchitecture)
        if is_pattern and replace(restored, **{name: value}) == restored:
            continue  # A period for the same layers.
        if _comparable(actual.get(key)) != _comparable(value):
            yield f"{key} is {value!r}, but the restored model has {actual.get(key)!r}. Leave it null."


def _comparable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def format_needed(stored_keys: Mapping[str, Any]) -> int:
    """The lowest format of a saved model that has all of these keys."""
    schemas = (GPTArchitecture, BertArchitecture, EncoderDecoderArchitecture)
    formats = [schema.later_keys.get(key, 1) for schema in schemas for key in stored_keys]
    if isinstance(head := stored_keys.get("head"), Mapping):
        formats += [BertHead.later_keys.get(key, 1) for key in head]
    return max(formats)
