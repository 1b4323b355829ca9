"""The rules that describe a Hugging Face family: how its config fields and its tensors map to ours."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from isotron.convert.lazy import LazyTensor, stacked, stacked_rows
from isotron.errors import IsotronError, first_few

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
GATED_ACTIVATIONS = {theirs: GATED[ours] for theirs, ours in ACTIVATIONS.items() if ours in GATED}


def their_activation(ours: str) -> str:
    """Return transformers' name for one of our activations, gated or not."""
    return next(theirs for theirs, plain in ACTIVATIONS.items() if ours in (plain, GATED.get(plain)))


@dataclass(frozen=True)
class TensorRule:
    """A rule that builds one of our tensors from transformers', by concatenating rows within each of `groups`."""

    sources: Sequence[str]
    groups: int = 1
    """Megatron keeps each key head next to its queries and values, so that tensor ranks get whole groups."""
    transposed: bool = False
    fused: int = 1
    """The number of parts that are already concatenated in each source."""
    shares: Sequence[int] = ()
    """The parts' relative sizes, if they differ."""
    experts: int = 0
    """The number of experts that our tensor stacks, or 0. `sources` then lists each expert's tensors in turn."""

    def combine(self, tensors: Sequence[LazyTensor]) -> LazyTensor:
        if self.experts:
            return self._combine_experts(tensors)
        tensors = [tensor.t() if self.transposed else tensor for tensor in tensors]
        if len(tensors) == self.fused == 1:
            return tensors[0]
        within = self.shares if self.shares and len(tensors) == 1 else [1] * self.fused
        if any(
            each.shape[0] % (sum(within) * self.groups) or each.shape[1:] != tensors[0].shape[1:] for each in tensors
        ):
            raise self._misfit()
        parts = [part for tensor in tensors for part in _cut(tensor, within)]
        by_part = [_cut(part, [1] * self.groups) for part in parts]
        return stacked_rows([groups[group] for group in range(self.groups) for groups in by_part])

    def split(self, tensor: LazyTensor) -> list[LazyTensor]:
        """Split our tensor into its sources. This is the inverse of `combine`."""
        if self.experts:
            return [part for index in range(self.experts) for part in self._of_expert(index).split(tensor.at(index))]
        shares = self.shares or [1] * len(self.sources) * self.fused
        by_group = [_cut(group, shares) for group in _cut(tensor, [1] * self.groups)]
        parts = [stacked_rows(groups) for groups in zip(*by_group, strict=True)]
        tensors = [stacked_rows(parts[i : i + self.fused]) for i in range(0, len(parts), self.fused)]
        return [each.t() if self.transposed else each for each in tensors]

    def _combine_experts(self, tensors: Sequence[LazyTensor]) -> LazyTensor:
        by_name = dict(zip(self.sources, tensors, strict=True))
        rules = map(self._of_expert, range(self.experts))
        experts = [rule.combine([by_name[source] for source in rule.sources]) for rule in rules]
        if len({expert.shape for expert in experts}) > 1:
            raise self._misfit()
        return stacked(experts)

    def _of_expert(self, index: int) -> "TensorRule":
        count = len(self.sources) // self.experts
        return replace(self, sources=self.sources[index * count : (index + 1) * count], experts=0)

    def _misfit(self) -> IsotronError:
        return IsotronError(
            f"The shapes of {first_few(list(self.sources))} do not fit the config. "
            "The config and the weights do not belong together."
        )


def _cut(tensor: LazyTensor, shares: Sequence[int]) -> list[LazyTensor]:
    """Split a tensor's rows in the proportions of `shares`."""
    unit = tensor.shape[0] // sum(shares)
    return [
        tensor.rows(unit * start, unit * share)
        for start, share in zip(accumulate(shares, initial=0), shares, strict=False)
    ]


def module_rules(ours: str, theirs: str | Sequence[str], *, bias: bool, **options: Any) -> dict[str, TensorRule]:
    """Make the rules for a module's weight, and its bias if it has one."""
    sources = [theirs] if isinstance(theirs, str) else theirs
    kinds = ("weight", "bias") if bias else ("weight",)
    return {f"{ours}.{kind}": TensorRule([f"{source}.{kind}" for source in sources], **options) for kind in kinds}


# Any model's config may have these bookkeeping fields and defaults. The recipe sets dropout and initialization.
_INERT_FIELDS = re.compile(
    r"_.*|unsloth.*|.*_version|.*_token_id|(torch_)?dtype|architectures|model_type|use_cache|initializer_range"
    r"|id2label|label2id|problem_type|output_\w+|return_dict|chunk_size_feed_forward|task_specific_params"
    r"|gradient_checkpointing|tokenizer_class|transformers\.js_config"
)
# transformers keeps a field that the config's class does not declare, but only these have any effect.
_READ_BY_EVERY_MODEL = ("quantization_config", "transformers_weights", "is_causal", "layer_types", "kv_sharing_modes")
_READ_BY_THE_CACHE = ("sliding_window", "attention_chunk_size")
_DROPOUT_FIELDS: dict[str, Sequence[str]] = {
    "hidden_dropout": ("resid_pdrop", "hidden_dropout_prob", "dropout_rate"),
    "attention_dropout": ("attn_pdrop", "attention_probs_dropout_prob", "dropout_rate", "attention_dropout"),
}


class Fields:
    """A transformers config that records which fields were read, and which have unsupported values."""

    def __init__(self, config: Any, folder: Path, tensors: Callable[[], Mapping[str, LazyTensor]]) -> None:
        self.config = config
        self.folder = folder
        self.tensors = tensors
        """A function that opens the weights, for facts that the config lacks. It may have to download them."""
        self.read: set[str] = set()
        self.problems: list[str] = []
        self.warnings: list[str] = []

    def translate(self, rule: "ConfigRule") -> dict[str, Any]:
        """Apply the rule. A field that transformers reads and the rule does not must have its default value."""
        if self.config.to_dict().get("per_layer_config"):  # Reading a field that differs by layer would fail.
            raise IsotronError(
                f"{self.folder / 'config.json'}: per_layer_config is set, which Isotron does not support."
            )
        values = rule.read(self)
        defaults = type(self.config)().to_dict()
        undeclared = []
        for name, value in self.config.to_dict().items():
            if name in self.read or name in rule.inert_fields or _INERT_FIELDS.fullmatch(name):
                continue
            if name in defaults and value != defaults[name]:
                self.problems.append(f"{name} is {value!r}, but Isotron supports only {defaults[name]!r}.")
            elif name not in defaults and value:
                undeclared.append(name)
        self._review_undeclared(undeclared)
        return values

    def _review_undeclared(self, names: Sequence[str]) -> None:
        """Reject the undeclared fields that change the model in transformers, and warn about the others."""
        unread = []
        for name in names:
            if name in _READ_BY_EVERY_MODEL and not self._says_full_attention(name):
                self.problems.append(f"{name} is unknown to Isotron, and changes the model in transformers.")
            elif name in _READ_BY_THE_CACHE:
                self.warnings.append(
                    f"{name} is left out, since this family's attention does not use it. "
                    "transformers only shortens its cache to that length when it generates."
                )
            elif name == "auto_map":
                self.warnings.append("The folder's own code is not run. The model opens as transformers' class does.")
            else:
                unread.append(name)
        if unread:
            self.warnings.append(f"These fields have no effect, as in transformers: {first_few(unread)}.")

    def _says_full_attention(self, name: str) -> bool:
        """Tell whether the field is a `layer_types` that only restates the default of a model without a window."""
        has_window = bool(getattr(self.config, "sliding_window", None))
        return name == "layer_types" and not has_window and all(kind == "full_attention" for kind in self[name])

    def part(self, name: str, rule: "ConfigRule") -> dict[str, Any]:
        """Translate a nested config."""
        inner = Fields(self[name], self.folder, self.tensors)
        values = inner.translate(rule)
        self.problems += [f"In {name}: {problem}" for problem in inner.problems]
        self.warnings += [f"In {name}: {warning}" for warning in inner.warnings]
        return values

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self.config, name)

    def get(self, name: str, default: Any) -> Any:
        return self[name] if hasattr(self.config, name) else default

    def require(self, name: str, holds: bool, supported: str) -> None:
        if not holds:
            self.problems.append(f"{name} is {self[name]!r}, but Isotron supports only {supported}.")

    def choose(self, name: str, options: Mapping[str, str]) -> str:
        self.require(name, self[name] in options, ", ".join(options))
        return options.get(self[name], next(iter(options.values())))


@dataclass(frozen=True)
class ConfigRule:
    """A translation between some fields of a transformers config and our architecture keys."""

    read: Callable[[Fields], dict[str, Any]] = lambda fields: {}
    write: Callable[[Any], dict[str, Any]] = lambda architecture: {}
    """The inverse of `read`. It may lose keys: an export reads its config back, and reports what differs."""
    inert_fields: Collection[str] = ()
    """The fields that do not affect what the model computes."""


def joined(*rules: ConfigRule, inert_fields: Collection[str] = ()) -> ConfigRule:
    """Combine rules into one. A later rule overrides an earlier one."""
    return ConfigRule(
        lambda fields: {key: value for rule in rules for key, value in rule.read(fields).items()},
        lambda architecture: {name: value for rule in rules for name, value in rule.write(architecture).items()},
        set(inert_fields).union(*(rule.inert_fields for rule in rules)),
    )


def renamed_keys(**names: str) -> ConfigRule:
    """Make the rule for keys that transformers only names differently, given as `our_key="their_field"`."""
    return ConfigRule(
        lambda fields: {ours: fields[theirs] for ours, theirs in names.items()},
        lambda architecture: {theirs: getattr(architecture, ours) for ours, theirs in names.items()},
    )


def fixed_keys(**values: Any) -> ConfigRule:
    """Make the rule for keys that have the same value in every model of a family."""
    return ConfigRule(lambda fields: dict(values))


def activation_key(name: str, options: Mapping[str, str] = ACTIVATIONS) -> ConfigRule:
    return ConfigRule(
        lambda fields: {"activation": fields.choose(name, options)},
        lambda architecture: {name: their_activation(architecture.activation)},
    )


@dataclass(frozen=True)
class Family:
    """All that import, export and peft need to know about one `model_type` of transformers."""

    kind: str
    """The kind of model that it opens as, such as "gpt"."""
    config_rule: ConfigRule
    rules: Callable[[Any], dict[str, TensorRule]]
    """A function from our architecture to the rule for each of our weights."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Regex substitutions, applied in order, that turn any stored name of a tensor into its name in the rules."""
    inert_tensors: str = r"$^"
    tied_tensors: Mapping[str, str] = field(default_factory=dict)
    """Tied tensors that a file may store anyway, each with the tensor that it must then equal."""
    export_copies: Callable[[dict[str, Any]], Mapping[str, str]] = lambda config: {}
    """A function from an exported config to the further tensors that transformers needs, each with its original."""
    dropout_fields: Mapping[str, Sequence[str]] = field(default_factory=_DROPOUT_FIELDS.copy)
    usual_dropout: Mapping[str, float] = field(default_factory=dict)
    """The dropout of a model that states none, if it is not BERT's. `TASK_dropout` is that of a task's head."""
    normalize_config: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """A function that rewrites a config.json that some versions of transformers wrote and others cannot read."""
    unfuse: Callable[[str, LazyTensor], Mapping[str, LazyTensor]] | None = None
    """A function that splits a renamed tensor into those that the rules name, if it holds several."""
    has_experts: bool = False
    is_exportable: bool = True

    def as_in_rules(self, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Rename and split stored tensors into the form that the rules expect."""
        tensors: dict[str, LazyTensor] = {}
        for stored_name, tensor in stored.items():
            name = self.renamed(stored_name)
            tensors |= self.unfuse(name, tensor) if self.unfuse else {name: tensor}
        return tensors

    def renamed(self, stored_name: str) -> str:
        for pattern, replacement in self.renames.items():
            stored_name = re.sub(pattern, replacement, stored_name)
        return stored_name
