"""The terms in which each Hugging Face architecture is described."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotron.convert.tensors import TensorFiles, TensorsInMemory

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


def their_activation(ours: str) -> str:
    """transformers' name for the function, gated or not."""
    return next(theirs for theirs, plain in ACTIVATIONS.items() if ours in (plain, GATED.get(plain)))


@dataclass(frozen=True)
class Rule:
    """How one of our tensors is made of theirs: their rows, end to end within each of `groups` groups."""

    sources: Sequence[str]
    groups: int = 1
    """Megatron keeps each key head next to its queries and values, so that tensor ranks get whole groups."""
    transposed: bool = False
    fused: int = 1
    """How many equal parts each source already holds, end to end."""
    shares: Sequence[int] = ()
    """The sources' sizes, relative to each other, if they differ."""

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) == self.fused == 1:
            return tensors[0].t() if self.transposed else tensors[0]
        tensors = [tensor.t() if self.transposed else tensor for tensor in tensors]
        parts = [part for tensor in tensors for part in tensor.chunk(self.fused)]
        return torch.cat([part.unflatten(0, (self.groups, -1)) for part in parts], dim=1).flatten(0, 1)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """The inverse of `combine`."""
        shares, grouped = self.shares or [1] * len(self.sources) * self.fused, tensor.unflatten(0, (self.groups, -1))
        parts = [part.flatten(0, 1) for part in grouped.split([grouped.shape[1] * n // sum(shares) for n in shares], 1)]
        tensors = [torch.cat(parts[i : i + self.fused]) for i in range(0, len(parts), self.fused)]
        return [each.t() if self.transposed else each for each in tensors]


def module_rules(ours: str, theirs: str | Sequence[str], *, bias: bool, **options: Any) -> dict[str, Rule]:
    """The rules for a module's weight, and its bias if it has one."""
    sources = [theirs] if isinstance(theirs, str) else theirs
    kinds = ("weight", "bias") if bias else ("weight",)
    return {f"{ours}.{kind}": Rule([f"{source}.{kind}" for source in sources], **options) for kind in kinds}


# Bookkeeping and generation defaults, in any model's config. Dropout and initialisation are the recipe's.
_INERT_FIELDS = re.compile(
    r"_.*|unsloth.*|.*_version|.*_token_id|(torch_)?dtype|architectures|model_type|use_cache|initializer_range"
    r"|id2label|label2id|problem_type|output_\w+|return_dict|chunk_size_feed_forward|task_specific_params"
    r"|gradient_checkpointing|tokenizer_class|transformers\.js_config"
)


class Fields:
    """A transformers config, which remembers the fields that were read and those that cannot be honoured."""

    def __init__(self, config: Any, folder: Path, tensors: Callable[[], TensorFiles | TensorsInMemory]) -> None:
        self.config, self.folder = config, folder
        self.tensors = tensors
        """For what only the weights tell. It may have to download them."""
        self.read: set[str] = set()
        self.problems: list[str] = []

    def translate(self, table: Callable[["Fields"], dict[str, Any]], inert: Collection[str]) -> dict[str, Any]:
        """Fields that the table does not read may stay only at transformers' default or, if it has none, off."""
        values, defaults = table(self), type(self.config)().to_dict()
        for name, value in self.config.to_dict().items():
            if name in self.read or name in inert or _INERT_FIELDS.fullmatch(name):
                continue
            if name in defaults and value != defaults[name]:
                self.problems.append(f"{name} is {value!r}, but Isotron supports only {defaults[name]!r}.")
            elif name not in defaults and value:
                advice = "If it has no effect, remove it from a copy of the folder."
                self.problems.append(f"{name} is unknown to Isotron. {advice}")
        return values

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The fields that are one of our keys under another name."""
        return {ours: self[theirs] for ours, theirs in names.items()}

    def part(self, name: str, table: Callable[["Fields"], dict[str, Any]], inert: Collection[str]) -> dict[str, Any]:
        """Translate a config inside this one."""
        inner = Fields(self[name], self.folder, self.tensors)
        values = inner.translate(table, inert)
        self.problems += [f"In {name}: {problem}" for problem in inner.problems]
        return values

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self.config, name)

    def require(self, name: str, holds: bool, supported: str) -> None:
        if not holds:
            self.problems.append(f"{name} is {self[name]!r}, but Isotron supports only {supported}.")

    def choose(self, name: str, options: Mapping[str, str]) -> str:
        self.require(name, self[name] in options, ", ".join(options))
        return options.get(self[name], next(iter(options.values())))


def under_their_names(section: object, names: Mapping[str, str]) -> dict[str, Any]:
    """The inverse of `Fields.renamed`."""
    return {theirs: getattr(section, ours) for ours, theirs in names.items()}


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers."""

    kind: str
    """Which of our models it is."""
    architecture: Callable[[Fields], dict[str, Any]]
    rules: Callable[[Any], dict[str, Rule]]
    """From our parsed architecture."""
    config: Callable[[Any], dict[str, Any]] | None = None
    """The inverse of `architecture`, as far as it goes. Export checks it by importing it again."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Substitutions that, in order, turn any name a tensor has been stored under into the one in the rules."""
    inert_fields: frozenset[str] = frozenset()
    """Config fields that have no bearing on what the model computes."""
    inert_tensors: str = r"$^"
    tied_tensors: Mapping[str, str] = field(default_factory=dict)
    """Tensors that may be stored although they are tied, and what they then have to equal."""
