"""The keys under `model` that all models share."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from isotron.configs.architecture import Architecture, GPTArchitecture, Options
from isotron.configs.bert_tasks import LabelOptions, TextData
from isotron.configs.corpus_data import BertData, CorpusData, GPTPretrainingData
from isotron.configs.data import DataConfig
from isotron.configs.layout import Layout
from isotron.configs.limits import BatchSize, Sentinels
from isotron.configs.peft import PeftConfig
from isotron.configs.section import (
    Count,
    NonNegative,
    NonNegativeInt,
    Positive,
    Probability,
    Section,
    as_mapping,
    keys_of,
    parse_section,
)
from isotron.configs.vision import NevaArchitecture

MEGATRON_TOKENIZERS = {
    "GPT2BPETokenizer": "openai-community/gpt2",
    "BertWordPieceLowerCase": "google-bert/bert-base-uncased",
    "BertWordPieceCase": "google-bert/bert-base-cased",
}
"""Megatron's tokenizer types, each with the Hugging Face tokenizer that is used if no file is named."""
OPTIMIZERS = {
    "auto": "isotron.optim.adamw:AdamW",
    "fused_adam": "isotron.optim.adamw:AdamW",
    "adamw": "isotron.optim.adamw:AdamW",
    "distributed_fused_adam": "isotron.optim.adamw:AdamW",
}
"""The class for each value of `model.optim.name`. A name that starts with `distributed_` shards the state."""
PRETRAINING_BALANCING_COEFF = 0.01
"""The default `moe_aux_loss_coeff` in pretraining, which is the Switch Transformer's."""
MEAN_GROUP_SIZE = 4
TEXT_MEAN_GROUP_SIZE = 16
"""The default `micro_batch_size` with `micro_batch_mean`: in general, and for classifying and tagging."""


def _checked_class_weights(value: Any) -> Any:
    """Refuse all wrong forms with one message, and spell each label as text, as a data file's labels are."""
    if value is None or value == "balanced":
        return value
    weights = list(value.values()) if isinstance(value, Mapping) else value if isinstance(value, list) else []
    if not weights or not all(type(each) in (int, float) and 0 <= each <= sys.float_info.max for each in weights):
        raise ValueError("balanced, or numbers of 0 or more in a list, such as [1,5], or by label, such as {spam:5}")
    return {str(label): weight for label, weight in value.items()} if isinstance(value, Mapping) else value


ClassWeights = Literal["balanced"] | list[float] | dict[str, float]


@dataclass(frozen=True, kw_only=True)
class LossConfig(Section):
    reduction: Literal["per_sample", "per_token", "micro_batch_mean"] = "per_sample"
    class_weights: Annotated[ClassWeights | None, BeforeValidator(_checked_class_weights)] = None


def _checked_tokens(value: Any) -> Any:
    """Accept one token or a list of them. A number is refused, since its spelling is lost: 1.50 has become 1.5."""
    tokens = [value] if isinstance(value, str) else () if value is None else value
    if not isinstance(tokens, list | tuple) or not all(isinstance(token, str) and token for token in tokens):
        raise ValueError("""non-empty texts, with quotes around numbers and brackets, as in '[tide,"1.50","[X]"]'""")
    return tokens


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Section):
    library: Literal["huggingface", "byte-level", "megatron", "sentencepiece"] | None = None
    type: str | None = None
    model: str | None = None
    vocab_file: str | None = None
    merge_file: str | None = None
    num_sentinel_tokens: Sentinels | None = None
    add_tokens: Annotated[tuple[str, ...], BeforeValidator(_checked_tokens)] = ()

    @property
    def is_named(self) -> bool:
        return self.library is not None or self.type is not None

    def problems(self) -> Iterator[str]:
        given = {key for key in ("type", "model", "vocab_file", "merge_file") if getattr(self, key)}
        with_files = {"type", "vocab_file", *(["merge_file"] if self.type == "GPT2BPETokenizer" else [])}
        forms: dict[str | None, list[set[str]]] = {
            None: [{"type"}, set()],
            "huggingface": [{"type"}],
            "byte-level": [set()],
            "sentencepiece": [{"model"}],
            "megatron": [with_files, {"type"}],
        }
        if self.library == "megatron" and self.type not in MEGATRON_TOKENIZERS:
            yield f"model.tokenizer.library=megatron needs a model.tokenizer.type of {', '.join(MEGATRON_TOKENIZERS)}."
        elif given not in forms[self.library]:
            needed = " and ".join(f"model.tokenizer.{key}" for key in sorted(forms[self.library][0])) or "no other key"
            yield f"With model.tokenizer.library={self.library or 'null'}, set {needed}, and leave the rest null."


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Section):
    name: Literal["CosineAnnealing", "WarmupAnnealing", "WarmupPolicy"] = "CosineAnnealing"
    warmup_steps: NonNegativeInt | None = None
    warmup_ratio: Probability | None = None
    constant_steps: NonNegativeInt = 0
    max_steps: Count | None = None
    min_lr: NonNegative = 0.0

    def problems(self) -> Iterator[str]:
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            yield "Set model.optim.sched.warmup_steps or model.optim.sched.warmup_ratio, not both."
        if self.constant_steps and self.name != "CosineAnnealing":
            yield "model.optim.sched.constant_steps needs model.optim.sched.name=CosineAnnealing."
        if self.min_lr and self.name == "WarmupPolicy":
            yield "model.optim.sched.min_lr must be 0 with WarmupPolicy, which does not decay."


def optimizer_name(name: str, sharded: bool) -> str:
    """Name the same optimizer with sharded state, if it has that form, or with replicated state."""
    replicated = "fused_adam" if name in ("auto", "adamw") else name.removeprefix("distributed_")
    return f"distributed_{replicated}" if sharded and f"distributed_{replicated}" in OPTIMIZERS else replicated


def _require_optimizer(name: str) -> str:
    if name not in OPTIMIZERS:
        *others, last = map(repr, OPTIMIZERS)
        raise ValueError(f"{', '.join(others)} or {last}")
    return name


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    name: Annotated[str, AfterValidator(_require_optimizer)] = "auto"
    lr: NonNegative = 1e-4
    weight_decay: NonNegative = 0.01
    betas: tuple[Probability, Probability] = (0.9, 0.98)
    eps: Positive = 1e-8
    sched: ScheduleConfig | None = ScheduleConfig()
    overlap_grad_sync: bool | None = None
    overlap_param_sync: bool | None = None
    bucket_cap_mb: Positive | None = None

    @property
    def is_distributed(self) -> bool:
        return self.name.startswith("distributed_")

    def on_replicas(self, replicas: int) -> "OptimizerConfig":
        """Resolve `auto`, which shards the optimizer's state wherever several ranks hold the same weights."""
        return replace(self, name=optimizer_name("auto", sharded=replicas > 1)) if self.name == "auto" else self

    def problems(self) -> Iterator[str]:
        if self.sched is not None:
            yield from self.sched.problems()
            if self.sched.min_lr > self.lr:
                yield f"model.optim.sched.min_lr ({self.sched.min_lr}) is above model.optim.lr ({self.lr})."


@dataclass(frozen=True, kw_only=True)
class Settings(Layout):
    restore_from_path: str | None = None
    global_batch_size: BatchSize = 8
    seed: NonNegativeInt = 1234
    init_method_std: Positive = 0.02
    hidden_dropout: Probability = 0.0
    attention_dropout: Probability = 0.0
    classifier_dropout: Probability | None = None
    """The dropout before a BERT's classifier or tagger, if it is not `hidden_dropout`."""
    exact_attention_dropout: bool = True
    moe_router_load_balancing_type: Literal["aux_loss", "global_aux_loss", "seq_aux_loss", "none"] = "aux_loss"
    moe_aux_loss_coeff: NonNegative | None = None
    moe_z_loss_coeff: NonNegative | None = None
    megatron_legacy: bool = False
    native_amp_init_scale: Positive = 2.0**16
    native_amp_growth_interval: Count = 1000
    hysteresis: Count = 2
    loss: LossConfig = LossConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    optim: OptimizerConfig = OptimizerConfig()
    peft: PeftConfig = PeftConfig()
    objective: dict[str, Any] | None = None
    reference_path: str | None = None

    @property
    def dropout_keys(self) -> list[str]:
        """The dropout keys whose probability is above 0."""
        probs = {
            "model.hidden_dropout": self.hidden_dropout,
            "model.attention_dropout": self.attention_dropout,
            "model.classifier_dropout": self.classifier_dropout or 0,
            "model.peft.lora_tuning.adapter_dropout": self.peft.lora_tuning.adapter_dropout,
        }
        return [key for key, prob in probs.items() if prob]

    @property
    def balancing_coeff(self) -> float:
        """The weight of the balancing loss, in a model that has experts."""
        if self.moe_router_load_balancing_type == "none":
            return 0.0
        return self.default_balancing_coeff if self.moe_aux_loss_coeff is None else self.moe_aux_loss_coeff

    @property
    def default_balancing_coeff(self) -> float:
        return 0.0

    @property
    def balances_each_sample(self) -> bool:
        return self.moe_router_load_balancing_type == "seq_aux_loss"

    def expert_warnings(self, architecture: Architecture) -> Iterator[str]:
        if not isinstance(architecture, GPTArchitecture) or not architecture.has_experts:
            for key in ("moe_aux_loss_coeff", "moe_z_loss_coeff"):
                if getattr(self, key):
                    yield f"model.{key} has no effect, because the model has no experts."
            if self.balances_each_sample:
                yield "model.moe_router_load_balancing_type has no effect, because the model has no experts."
            return
        if self.moe_router_load_balancing_type in ("seq_aux_loss", "global_aux_loss") and not self.balancing_coeff:
            yield "model.moe_aux_loss_coeff is 0, so the balancing loss is logged but not trained on."
        if architecture.moe_router_topk == 1 and not architecture.moe_router_pre_softmax:
            yield (
                "With model.moe_router_topk=1 the chosen expert's weight is always 1, so the model's loss cannot teach "
                "the routers. That needs model.moe_router_pre_softmax=true."
            )

    def fit_problems(self, architecture: Architecture) -> Iterator[str]:
        yield from super().fit_problems(architecture)
        yield from self.peft.lora_tuning.fit_problems(architecture)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.micro_batch_tokens and self.loss.reduction == "micro_batch_mean":
            yield "model.loss.reduction=micro_batch_mean counts in samples, so model.micro_batch_tokens must be null."
        if self.moe_aux_loss_coeff and self.moe_router_load_balancing_type == "none":
            yield "model.moe_aux_loss_coeff must be 0 with model.moe_router_load_balancing_type=none."
        yield from self.tokenizer.problems()
        yield from self.optim.problems()
        yield from self.peft.problems()


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    """The validated `model` group. `architecture` holds only the architecture keys that the user set."""

    data: DataConfig
    options: Options = Options()
    architecture: Mapping[str, Any] = field(default_factory=dict)
    left_to_model: tuple[str, ...] = ()
    """The null or `auto` keys that depend on the model. They hold placeholders until the model is opened."""

    def __post_init__(self) -> None:
        if self.moe_aux_loss_coeff == self.default_balancing_coeff:  # Stating the default changes nothing.
            object.__setattr__(self, "moe_aux_loss_coeff", None)
        if self.loss.reduction == "micro_batch_mean" and self.micro_batch_size is None:
            # With this reduction the size is part of the loss, so it must not depend on the device.
            size = TEXT_MEAN_GROUP_SIZE if isinstance(self.data, TextData) else MEAN_GROUP_SIZE
            object.__setattr__(self, "micro_batch_size", size)

    @property
    def default_balancing_coeff(self) -> float:
        return PRETRAINING_BALANCING_COEFF if isinstance(self.data, GPTPretrainingData) else 0.0


@dataclass(frozen=True)
class Schema:
    """The keys of one kind of model and task, beside those that all share."""

    architecture: type[Architecture]
    data: type[DataConfig]
    options: type[Options] = Options


def parse_model(values: Any, schema: Schema, problems: list[str]) -> ModelConfig:
    architecture_schema = schema.architecture
    data_schema = schema.data
    values = as_mapping(values, "model", problems)
    architecture_keys = architecture_schema.keys()
    known_keys = [
        *keys_of(Settings, "model"),
        *(key for key in keys_of(architecture_schema, "model") if key.split(".")[1] in architecture_keys),
        *keys_of(schema.options, "model"),
        *keys_of(data_schema, "model.data"),
        "model.data",
    ]
    data_values = data_schema.with_inherited_keys(as_mapping(values.pop("data", None), "model.data", problems))
    if issubclass(data_schema, CorpusData):
        known_keys.append("model.encoder_seq_length")
        _merge_sequence_lengths(values.pop("encoder_seq_length", None), data_values, problems)
    left = _take_keys_left_to_model(values, data_values, data_schema)
    requested = _without_nulls({key: values.pop(key, None) for key in architecture_keys})
    own = {key.name: values.pop(key.name) for key in fields(schema.options) if key.name in values}
    options = parse_section(schema.options, own, "model", problems, known_keys)

    settings = parse_section(Settings, values, "model", problems, known_keys)
    data = parse_section(data_schema, data_values, "model.data", problems, known_keys)
    architecture = parse_section(architecture_schema, requested, "model", problems, known_keys)
    problems += [*settings.problems(), *options.problems(), *data.problems()]
    if settings.classifier_dropout is not None and not isinstance(options, LabelOptions):
        problems.append("model.classifier_dropout is only for bert_classify and bert_tag.")
    if data.share_prefixes is True:
        problems += sharing_problems(settings, architecture_schema)
    # A pretrained architecture is checked later, once it is opened.
    if not (settings.restore_from_path or settings.peft.restore_from_path or options.names_pretrained_parts):
        problems += list(architecture.problems()) or settings.fit_problems(architecture)
    return ModelConfig(**vars(settings), data=data, options=options, architecture=requested, left_to_model=left)


def sharing_problems(settings: Settings, architecture: type[Architecture]) -> Iterator[str]:
    if not _can_share_prefixes(architecture):
        yield (
            "model.data.share_prefixes=true is for GPT. In this model, a prefix's activations depend on the rest "
            "of the sample, so samples cannot share them. Set it to auto."
        )
    elif keys := settings.dropout_keys:
        yield (
            "model.data.share_prefixes=true would give samples one dropout mask where they share a prefix. "
            f"Set it to auto, or {' and '.join(keys)} to 0."
        )


def prefix_sharing(config: ModelConfig, architecture: Architecture) -> Literal["auto", True, False]:
    """Resolve `share_prefixes` for passes without dropout. `auto` is off for padded rows and for a corpus."""
    is_unsuited = config.data.packed_sequence is False or isinstance(config.data, CorpusData)
    if config.data.share_prefixes == "auto" and (is_unsuited or not _can_share_prefixes(type(architecture))):
        return False
    return config.data.share_prefixes


def _can_share_prefixes(architecture: type[Architecture]) -> bool:
    """Tell whether a token's activations depend only on the tokens up to it, and on no source or image."""
    return issubclass(architecture, GPTArchitecture) and not issubclass(architecture, NevaArchitecture)


def _take_keys_left_to_model(
    values: dict[str, Any], data_values: dict[str, Any], data_schema: type[DataConfig]
) -> tuple[str, ...]:
    """Put placeholders in place of the null and `auto` keys whose values depend on the model, and name those keys."""
    left: list[str] = [key for key in ("hidden_dropout", "attention_dropout") if key in values and values[key] is None]
    for key in left:
        del values[key]
    optim = values.get("optim") or {}
    if isinstance(optim, Mapping) and optim.get("lr") is None:
        values["optim"] = {key: value for key, value in optim.items() if key != "lr"}
        left.append("lr")
    if issubclass(data_schema, CorpusData) and "seq_length" not in data_values:
        left.append("seq_length")
    for group, key in ((values, "bert_binary_head"), (data_values, "whole_word_masking")):
        if data_schema is BertData and group.get(key) == "auto":
            group[key] = True
            left.append(key)
    return tuple(left)


def _merge_sequence_lengths(encoder_seq_length: Any, data_values: dict[str, Any], problems: list[str]) -> None:
    """Accept either of NeMo's two keys for the length of a pretraining sample."""
    given = [length for length in (data_values.pop("seq_length", None), encoder_seq_length) if length is not None]
    if given:
        data_values["seq_length"] = given[0]
        if given[0] != given[-1]:
            problems.append(f"model.data.seq_length and model.encoder_seq_length differ: {given}. Set one.")


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    pruned = {key: _without_nulls(value) if isinstance(value, Mapping) else value for key, value in values.items()}
    return {key: value for key, value in pruned.items() if value not in (None, {})}
