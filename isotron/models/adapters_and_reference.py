"""The adapters that a BERT takes its head from."""

from collections.abc import Mapping
from typing import Any, TypeVar

from isotron.configs.architecture import Architecture
from isotron.configs.peft import PeftConfig
from isotron.convert.source import Source
from isotron.models import adapters

A = TypeVar("A", bound=Architecture)


def open_adapters(peft: PeftConfig, bases: Mapping[str, Source[Any]], kind: str, architecture: A) -> Source[A] | None:
    """Open those of `model.peft.restore_from_path`, if that is set."""
    name = peft.restore_from_path
    return adapters.open_adapters(name, bases, kind, type(architecture)) if name else None
