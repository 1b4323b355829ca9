"""A model before it has any weights: its checked config, its task, its architecture and its tokenizer."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import asdict, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from torch import nn

from isotron.configs.architecture import Architecture, conflicts, parse_architecture
from isotron.configs.data import RecordReading, Split
from isotron.configs.job import BAD_CONFIG, parse_model_alone
from isotron.configs.layout import Layout
from isotron.configs.model import ModelConfig
from isotron.configs.objective import build_objective
from isotron.configs.vision import NevaOptions
from isotron.convert.nemo.source import NemoSource
from isotron.convert.precision import Precision
from isotron.convert.saved_model import WHOLE, Base, Description, RandomStart
from isotron.convert.source import ModelSource, open_source
from isotron.convert.stored import WORD_EMBEDDINGS
from isotron.data.context import DataContext
from isotron.data.records.bad_records import PROBLEMS_SHOWN
from isotron.data.samples import Mixture, Sample
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, first_few, raise_problems
from isotron.losses import Objective
from isotron.losses.objective import has_first_pass
from isotron.specs.adapters import (
    default_token_ids,
    with_adapter_defaults,
    with_keys_of_adapters,
    with_token_ids,
    with_trained_rows,
    with_tuning,
)
from isotron.specs.defaults import with_model_defaults, with_trained_columns
from isotron.specs.found_inputs import FoundInputs, InputFinder
from isotron.specs.inputs import as_records
from isotron.specs.new_tokens import NewTokens, may_add_tokens, token_warnings
from isotron.specs.sources import open_adapters, open_reference, open_start, recorded_reference
from isotron.specs.tokenizer import generation_defaults, make_tokenizer, require_fitting_tokenizer
from isotron.tasks import choose_task

if TYPE_CHECKING:
    from isotron.nn.layers import Stage

A = TypeVar("A", bound=Architecture)


class ModelSpec(Generic[A]):
    """Everything about a model that is known before its weights are read.

    A subclass sets the two attributes and defines `recipe_for` and `build_chunk`. It may override the six methods
    that follow those.
    """

    kind: ClassVar[str]
    architecture_class: type[A]

    def __init__(
        self,
        config: ModelConfig,
        objective: Objective | None = None,
        source: ModelSource[A] | None = None,
        finder: InputFinder | None = None,
        problems_shown: int = PROBLEMS_SHOWN,
    ) -> None:
        """Check the config. `source` replaces `config.restore_from_path`, if that model is already open."""
        self._problems_shown = problems_shown
        self.given_config = config
        """The config as the user wrote it. In `config`, the keys that were left to the model have their values."""
        self.given_data_keys: dict[str, Any] = {}
        """The keys under `model.data` that name the records which were given to the trainer."""
        # An objective object is not in the config, so the run's identity records its plain attributes.
        attributes = vars(objective) if objective else {}
        self.given_objective_settings = {
            name: value for name, value in attributes.items() if isinstance(value, str | int | float)
        }
        self.objective = build_objective(config.objective, objective, config.loss.reduction)
        self.found = finder.find_inputs(config, self._needs_start) if finder else FoundInputs(config)
        config, source = self.found.config, source or self.found.checkpoint
        if source is None:
            config, source = open_start(config, self.kind, self.architecture_class)
        self.source = source
        self.config = config = with_model_defaults(config, self.objective, self.source)
        self.adapters: ModelSource[A] | None = None
        """The adapters of `model.peft.restore_from_path`, which the run continues to train."""
        if adapters_path := config.peft.restore_from_path:
            self.adapters = open_adapters(adapters_path, self.bases, self.kind, self.architecture_class)
        self.config = config = with_trained_columns(config, self.adapters or self.source)
        self.task = choose_task(self.kind, config, self.objective, self.restored_architecture())

        problems = list(self.task.problems())
        pretrained = self.source_of(WORD_EMBEDDINGS)
        if pretrained and config.tokenizer.is_named:
            require_fitting_tokenizer(self.tokenizer, config.tokenizer, self.adapters or pretrained)
        self.architecture: A = self.task.with_head(self.with_options(self._starting_architecture(problems)))
        problems += self.architecture.problems()
        if config.peft.lora and not problems:
            self.config = config = self._with_adapter_defaults(config)
        problems += config.fit_problems(self.architecture)
        raise_problems(BAD_CONFIG, problems)
        if self.architecture.has_task_head and self.task.head is None:
            raise IsotronError(f"{config.restore_from_path} has a head that none of this Isotron's tasks knows.")

        # An export needs these. Read them now, since the source's files may be gone by then.
        self.generation_defaults = generation_defaults(config, pretrained, self.adapters)
        starts = [each for each in (pretrained, self.adapters) if each]
        self.reference = open_reference(config.reference_path, self.objective, self.kind, self.architecture, starts)

    @classmethod
    def recipe_for(cls, values: Mapping[str, Any]) -> str:
        """Name a recipe that has these `model` keys, for a model that is built outside a job."""
        raise NotImplementedError

    def build_chunk(self, stage: "Stage") -> nn.Module:
        raise NotImplementedError

    def restored_architecture(self) -> A | None:
        """Return the architecture that the task starts from, or None for a new model."""
        return self.source.architecture if self.source else None

    def default_architecture(self) -> dict[str, Any]:
        """Return the default architecture keys of a new model."""
        return {"vocab_size": self.tokenizer.vocab_size, "max_position_embeddings": self.config.data.sequence_length}

    def with_options(self, architecture: A) -> A:
        """Apply the config's options that change the architecture, even of a restored model."""
        return architecture

    def source_of(self, weight_name: str) -> ModelSource[Any] | None:
        """Return the stored model that a weight comes from, or None if it starts at random."""
        return None if self.task.is_new(weight_name) else self.source

    @property
    def bases(self) -> Mapping[str, ModelSource[Any]]:
        """The stored models that can be the base of adapters."""
        return {WHOLE: self.source} if self.source else {}

    def warnings(self) -> Iterator[str]:
        yield from self.task.warnings()
        yield from self.config.expert_warnings(self.architecture)
        if may_add_tokens(self.config):
            yield from token_warnings(self.given_config, self.tokenizer, self.new_tokens)
        ignored = getattr(self.config.data, "ignored_fields", None)
        if ignored and getattr(self.given_config.data, "ignored_fields", None) is None:
            yield (
                f"The model was trained without the fields {first_few(ignored)}, so they are ignored here too. "
                "To read them, set model.data.ignored_fields=[]."
            )
        if self.config.megatron_legacy and not isinstance(self.source, NemoSource):
            yield "model.megatron_legacy gives the order of an archive's weights, and this model is from no archive."

    @property
    def needed_sources(self) -> list[ModelSource[Any]]:
        """List the stored models that a run reads even when it resumes from a checkpoint."""
        starts = self.bases.values() if self._needs_start else ()
        frozen = [model.source for model in self.frozen_models.values()]
        return [source for source in (*starts, self.adapters, self.reference, *frozen) if source]

    def _starting_architecture(self, problems: list[str]) -> A:
        """Take the source's architecture, or parse the config's. Add any conflicts between the two to `problems`."""
        config, source = self.config, self.source
        if source is None:
            keys = _merged(self.default_architecture(), config.architecture)
            return self.new_tokens.added_to(parse_architecture(self.architecture_class, keys, BAD_CONFIG))
        architecture = source.architecture
        if self.adapters:
            architecture = with_keys_of_adapters(architecture, self.adapters.architecture)
        grown = self.new_tokens.added_to(architecture)
        names_new_size = config.architecture.get("vocab_size") == grown.vocab_size
        problems += conflicts(config.architecture, grown if names_new_size else architecture)
        if config.megatron_legacy and isinstance(source, NemoSource) and not source.is_megatron_legacy:
            problems.append(
                f"model.megatron_legacy is true, but the config in {source.name} gives its weights another order. "
                "If that one is wrong, unpack the archive and change it there."
            )
        return grown

    def _with_adapter_defaults(self, config: ModelConfig) -> ModelConfig:
        if any(isinstance(token, str) for token in config.peft.lora_tuning.trainable_tokens or ()):
            config = with_token_ids(config, self.tokenizer)
        base = self.source_of(WORD_EMBEDDINGS)
        return with_adapter_defaults(config, self.architecture, base, self.adapters, self.new_tokens)

    @cached_property
    def frozen_models(self) -> dict[str, Self]:
        """The task's frozen models, by their config keys. They are opened on first use."""
        return {key: self._open_frozen(key, path) for key, path in self.task.frozen_models().items()}

    def _open_frozen(self, key: str, path: str) -> Self:
        source = open_source(path, self.kind, self.architecture_class, key)
        # Uneven stages and recompute count the trained model's layers, so a frozen model does not take those keys.
        names = [each.name for each in fields(Layout) if not each.name.startswith(("num_layers_", "activations_"))]
        config = parse_model_alone({"restore_from_path": path}, self.recipe_for({}))
        data = replace(config.data, packed_sequence=self.config.data.packed_sequence)
        config = replace(config, data=data, **{name: getattr(self.config, name) for name in names})
        raise_problems(f"{key}: {path} cannot be split as the model is", list(config.fit_problems(source.architecture)))
        return type(self)(config, source=source)

    def with_resumed_head(self, identity: Mapping[str, Any]) -> Self:
        """Return the spec for resuming the run with that identity, or this one if its task ignores the stored head."""
        prefix = "model.head."
        keys = {key.removeprefix(prefix): value for key, value in identity.items() if key.startswith(prefix)}
        if not keys or (task := self.task.with_resumed_head(keys)) is self.task:
            return self
        spec = self._copy_without("data_context", "description")
        spec.task, spec.architecture = task, task.with_head(self.architecture)
        return spec

    def with_resumed_vocabulary(self, identity: Mapping[str, Any]) -> Self:
        """Return the spec without new tokens if the run with that identity began without them, or else this one."""
        if not self.new_tokens.are_absent_from(identity, self.config):
            return self
        spec = self._copy_without("data_context", "network_config", "description")
        spec.new_tokens = NewTokens()
        spec.architecture = replace(self.architecture, vocab_size=self.new_tokens.old_size)
        if self.config.peft.lora:
            given = self.given_config.peft.lora_tuning.trainable_tokens
            spec.config = spec._with_adapter_defaults(with_tuning(self.config, trainable_tokens=given))
        return spec

    def with_data(self, keys: Mapping[str, Any], keeps_head: bool) -> Self:
        """Return the spec with these keys under `model.data`. A new head follows the data, unless it is to be kept."""
        spec = self._copy_without("tokenizer", "data_context", "network_config", "description")
        spec.given_data_keys = self.given_data_keys | dict(keys)
        spec.given_config = replace(self.given_config, data=self.given_config.data.with_keys(keys))
        spec.config = replace(self.config, data=self.config.data.with_keys(keys))
        spec.config = with_trained_columns(spec.config, self.adapters or self.source)
        spec.task = choose_task(self.kind, spec.config, self.objective, self.restored_architecture())
        raise_problems(BAD_CONFIG, [*spec.config.data.problems(), *spec.task.problems()])
        if keeps_head and (head := getattr(self.architecture, "head", None)):
            spec.task = spec.task.with_resumed_head(asdict(head))
        else:
            spec.architecture = spec.task.with_head(self.architecture)
        return spec

    def _copy_without(self, *cached: str) -> Self:
        """Copy the spec, and have the copy compute these cached properties again."""
        spec = copy(self)
        for name in cached:
            vars(spec).pop(name, None)
        return spec

    @property
    def _needs_start(self) -> bool:
        """Tell whether the starting weights are a base, the reference, or the exact values of NeVA's frozen parts."""
        config = self.given_config
        is_reference = has_first_pass(self.objective) and config.reference_path is None
        return bool(config.peft.lora) or is_reference or isinstance(config.options, NevaOptions)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return make_tokenizer(self.config, self.task, self.source_of(WORD_EMBEDDINGS), self.adapters)

    @cached_property
    def new_tokens(self) -> NewTokens:
        """The tokens that this job adds to the model that it starts from."""
        start = self.adapters or self.source_of(WORD_EMBEDDINGS)
        if start is None or not may_add_tokens(self.config):
            return NewTokens()
        return NewTokens.between(start, self.tokenizer, self.config.tokenizer.add_tokens)

    @cached_property
    def data_context(self) -> DataContext:
        return DataContext(
            self.tokenizer,
            self.config.seed,
            self.architecture,
            fields=tuple(self.objective.fields),
            binary_fields=tuple(self.objective.binary_fields),
            reading=self.config.data if isinstance(self.config.data, RecordReading) else RecordReading(),
            cache_folder=self.config.data.index_mapping_dir,
            problems_shown=self._problems_shown,
        )

    @property
    def config_with_new_rows(self) -> ModelConfig:
        """The config with the token rows that LoRA is known to train before any weights are read."""
        is_default = self.config.peft.lora_tuning.trainable_tokens is None
        return with_trained_rows(self.config, self.new_tokens.ids) if is_default else self.config

    @cached_property
    def network_config(self) -> ModelConfig:
        """The config to build the network from, with the default token rows that the base's weights call for."""
        base = self.source_of(WORD_EMBEDDINGS)
        if base is None or self.config.peft.lora_tuning.trainable_tokens is not None:
            return self.config
        try:
            tokenizer = self.tokenizer
        except IsotronError:  # Weights without a tokenizer still give logits, and have no special tokens.
            return with_tuning(self.config, trainable_tokens=())
        ids = default_token_ids(base, self.architecture, tokenizer, uses_sentinels=self.task.sentinels > 0)
        return with_trained_rows(self.config_with_new_rows, ids)

    @cached_property
    def description(self) -> Description:
        lora = self.network_config.peft.lora
        bases = {part: base.as_base() for part, base in self.bases.items()} if lora else {}
        settings = asdict(lora) if lora else None
        architecture = asdict(self.architecture)
        reference = self._reference_record()
        precision = start.precision if (start := self.source or self.source_of(WORD_EMBEDDINGS)) else Precision()
        return Description(self.kind, architecture, settings, bases, self.generation_defaults, reference, precision)

    def _reference_record(self) -> Base | RandomStart | None:
        """Name the model that training compares with, for a later validation of the saved model."""
        if not has_first_pass(self.objective):
            return None
        if start := self.reference or self.adapters or self.source:
            return start.as_base()
        return None if self.bases else RandomStart(self.config.seed, self.config.init_method_std)

    @cached_property
    def trained_against(self) -> ModelSource[Any] | RandomStart | None:
        """The reference that the restored model was trained against, if that is known. It is opened on first use."""
        return recorded_reference(self.source, self.adapters)

    def load_split(self, split: Split) -> Mixture:
        return self.task.load_split(split, self.data_context)

    def samples_to_score(self, records: Iterable[Mapping[str, Any]], prompt_template: str | None) -> list[Sample]:
        return self.task.samples_to_score(as_records(records), prompt_template, self.data_context)


def _merged(defaults: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    groups = {key for key in values.keys() & defaults.keys() if isinstance(defaults[key], Mapping)}
    return {**defaults, **values, **{key: _merged(defaults[key], values[key]) for key in groups}}
