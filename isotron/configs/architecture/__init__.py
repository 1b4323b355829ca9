"""The shape of each network. A saved model stores these keys, so they are part of its format."""
# ruff: noqa: F401  Other packages import these names from here.

from collections.abc import Mapping
from typing import Any, TypeVar

from isotron.configs.architecture.bert import BertArchitecture, BertHead, BertOptions
from isotron.configs.architecture.common import DERIVED, Architecture, LayerSettings, Options, Stack
from isotron.configs.architecture.comparison import TANH_FORMS, conflicts
from isotron.configs.architecture.encoder_decoder import EncoderDecoderArchitecture, EncoderDecoderStack
from isotron.configs.architecture.gpt import ROPE_SCALING_KEYS, GPTArchitecture, GPTOptions
from isotron.configs.section import Section, parse_section
from isotron.errors import raise_problems

A = TypeVar("A", bound=Section)


def parse_architecture(schema: type[A], values: Mapping[str, Any], heading: str) -> A:
    problems: list[str] = []
    architecture = parse_section(schema, values, "model", problems)
    raise_problems(heading, problems or list(architecture.problems()))
    return architecture
