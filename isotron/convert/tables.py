"""The terms in which each Hugging Face architecture is described."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "relu": "relu",
    "relu2": "squared-relu",
    "silu": "silu",
    "swish": "silu",
}
GATED = {"gelu": "geglu", "gelu-tanh": "geglu-tanh", "relu": "reglu", "silu": "swiglu"}


@dataclass(frozen=True)
class Rule:
    """How one of our tensors is made of theirs: their rows, end to end within each of `groups` groups."""

    sources: Sequence[str]
    groups: int = 1
    """Megatron keeps each key head next to its queries and values, so that tensor ranks get whole groups."""
    transposed: bool = False
    fused: int = 1
    """How many equal parts each source already holds, end to end."""

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        tensors = [tensor.t() if self.transposed else tensor for tensor in tensors]
        parts = [part for tensor in tensors for part in tensor.chunk(self.fused)]
        return torch.cat([part.unflatten(0, (self.groups, -1)) for part in parts], dim=1).flatten(0, 1)


def module_rules(ours: str, theirs: str | Sequence[str], *, bias: bool, **options: Any) -> dict[str, Rule]:
    """The rules for a module's weight, and its bias if it has one."""
    sources = [theirs] if isinstance(theirs, str) else theirs
    kinds = ("weight", "bias") if bias else ("weight",)
    return {f"{ours}.{kind}": Rule([f"{source}.{kind}" for source in sources], **options) for kind in kinds}


class Fields:
    """A transformers config, which remembers the fields that were read and those that cannot be honoured."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.read: set[str] = set()
        self.problems: list[str] = []

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self.config, name)

    def require(self, name: str, holds: bool, supported: str) -> None:
        if not holds:
            self.problems.append(f"{name} is {self[name]!r}, but Isotron supports only {supported}.")

    def choose(self, name: str, options: Mapping[str, str]) -> str:
        self.require(name, self[name] in options, ", ".join(options))
        return options.get(self[name], next(iter(options.values())))


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers."""

    kind: str
    """Which of our models it is."""
    architecture: Callable[[Fields], dict[str, Any]]
    rules: Callable[[Any], dict[str, Rule]]
    """From our parsed architecture."""
    prefix: str
    """Of the body's tensors. Checkpoints saved from the bare body lack it."""
    inert_fields: frozenset[str] = frozenset()
    """Config fields that have no bearing on what the model computes."""
    inert_tensors: str = r"$^"
    tied_tensors: Mapping[str, str] = field(default_factory=dict)
    """Tensors that may be stored although they are tied, and what they then have to equal."""
