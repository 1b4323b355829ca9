"""A model before it has any weights: its checked config, its task, its architecture and its tokenizer."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import asdict, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import nn

from isotron.configs.architecture import Architecture, conflicts, parse_architecture
from isotron.configs.data import RecordData, RecordReading, Split
from isotron.configs.job import BAD_CONFIG, parse_model_alone
from isotron.configs.layout import Layout
from isotron.configs.model import ModelConfig
from isotron.configs.objective import build_objective
from isotron.configs.paths import place_of
from isotron.configs.peft import is_adapter
from isotron.configs.vision import NevaOptions
from isotron.convert.lazy import LazyTensor
from isotron.convert.nemo.source import NemoSource
from isotron.convert.precision import Precision
from isotron.convert.saved_model import WHOLE, Base, Description, RandomStart
from isotron.convert.source import Source, open_source
from isotron.data.context import DataContext
from isotron.data.samples import Mixture, Sample
from isotron.data.text.tokenizer import (
    Tokenizer,
    add_stop_ids,
    configured_tokenizer,
    set_prompt_template,
    with_special_tokens,
)
from isotron.engine.without_storage import shards_without_storage
from isotron.errors import IsotronError, first_few, printable, raise_problems
from isotron.losses import Objective
from isotron.losses.objective import has_first_pass
from isotron.nn.initial_weights import random_weights
from isotron.parallel.shards import WORD_EMBEDDINGS, WeightSource
from isotron.specs.adapters import (
    default_token_ids,
    named_token_ids,
    open_adapters,
    with_keys_of_adapters,
    with_recorded_bases,
    with_shape,
    with_tuning,
)
from isotron.specs.defaults import with_model_defaults
from isotron.specs.found_inputs import FoundInputs, InputFinder
from isotron.specs.inputs import as_records
from isotron.specs.sources import as_it_started, open_reference, recorded_reference
from isotron.specs.tokenizer import require_fitting_tokenizer
from isotron.tasks import choose_task

if TYPE_CHECKING:
    from isotron.nn.layers import Stage

A = TypeVar("A", bound=Architecture)

_KEYS_WITH_IDS = ("_id", "_ids", "suppress_tokens", "sequence_bias")


class ModelSpec(Generic[A]):
    """A subclass gives the two attributes, `recipe_for` and `build_chunk`, and may change the six methods after."""

    kind: ClassVar[str]
    architecture_class: type[A]

    def __init__(
        self,
        config: ModelConfig,
        objective: Objective | None = None,
        source: Source[A] | None = None,
        finder: InputFinder | None = None,
    ) -> None:
        """`source` stands in for `config.restore_from_path`, if that is open already."""
        self.given_config = config
        """As the user wrote it. In `config`, the keys that were left to the model have their values."""
        # The config knows nothing of an objective that is handed in, so a run's identity takes its plain attributes.
        attributes = vars(objective) if objective else {}
        self.given_objective_settings = {
            name: value for name, value in attributes.items() if isinstance(value, str | int | float)
        }
        self.objective = build_objective(config.objective, objective, config.loss.reduction)
        self.found = finder.find_inputs(config, self._needs_start) if finder else FoundInputs(config)
        config, source = self.found.config, source or self.found.checkpoint
        adapters_path = config.peft.restore_from_path
        if source is None and adapters_path and not _names_a_base(config, adapters_path):
            config, source = with_recorded_bases(config, self.kind, self.architecture_class)
        elif source is None and config.restore_from_path is not None:
            source = open_source(config.restore_from_path, self.kind, self.architecture_class)
        self.source = source
        self.config = config = with_model_defaults(config, self.objective, self.source)
        self.adapters: Source[A] | None = None
        """Those of `model.peft.restore_from_path`, which the run trains further."""
        if adapters_path:
            self.adapters = open_adapters(adapters_path, self.bases, self.kind, self.architecture_class)
        self.task = choose_task(self.kind, config, self.objective, self.restored_architecture())

        problems = list(self.task.problems())
        if self.source is None:
            keys = _merged(self.default_architecture(), config.architecture)
            architecture = parse_architecture(self.architecture_class, keys, BAD_CONFIG)
        else:
            architecture = self.source.architecture
            if self.adapters:
                architecture = with_keys_of_adapters(architecture, self.adapters.architecture)
            problems += conflicts(config.architecture, architecture)
        if config.megatron_legacy and isinstance(self.source, NemoSource) and not self.source.is_megatron_legacy:
            problems.append(
                f"model.megatron_legacy is true, but the config in {self.source.name} gives its weights another order. "
                "If that one is wrong, unpack the archive and change it there."
            )
        self.architecture: A = self.task.with_head(self.with_options(architecture))
        problems += self.architecture.problems()
        if config.peft.lora and not problems:
            self.config = config = self._with_adapters_decided(config)
        problems += config.fit_problems(self.architecture)
        raise_problems(BAD_CONFIG, problems)
        if self.architecture.has_task_head and self.task.head is None:
            raise IsotronError(f"{config.restore_from_path} has a head that none of this Isotron's tasks knows.")

        if self.names_a_tokenizer and (pretrained := self.source_of(WORD_EMBEDDINGS)):
            require_fitting_tokenizer(self.tokenizer, config.tokenizer, self.adapters or pretrained)
        self.generation_defaults = self._read_generation_defaults()
        """For transformers, once it is exported. They are read now, while the source's files are there."""
        self.reference = open_reference(config.reference_path, self.objective, self.kind, self.architecture)

    @classmethod
    def recipe_for(cls, values: Mapping[str, Any]) -> str:
        """For a model that is built outside a job: a recipe that has these `model` keys."""
        raise NotImplementedError

    def build_chunk(self, stage: "Stage") -> nn.Module:
        raise NotImplementedError

    def restored_architecture(self) -> A | None:
        """What the task finds to start from."""
        return self.source.architecture if self.source else None

    def default_architecture(self) -> dict[str, Any]:
        """The architecture keys of a model that is not restored, where the user sets none."""
        return {"vocab_size": self.tokenizer.vocab_size, "max_position_embeddings": self.config.data.sequence_length}

    def with_options(self, architecture: A) -> A:
        """With what the config's options change, even in a restored model."""
        return architecture

    def source_of(self, weight_name: str) -> Source[Any] | None:
        """Where that weight comes from. None is a random draw."""
        return None if self.task.is_new(weight_name) else self.source

    @property
    def bases(self) -> Mapping[str, Source[Any]]:
        """The stored models that adapters can rest on."""
        return {WHOLE: self.source} if self.source else {}

    def warnings(self) -> Iterator[str]:
        yield from self.task.warnings()
        yield from self.config.expert_warnings(self.architecture)
        if self.config.megatron_legacy and not isinstance(self.source, NemoSource):
            yield "model.megatron_legacy gives the order of an archive's weights, and this model is from no archive."

    @property
    def needed_sources(self) -> list[Source[Any]]:
        """List the stored models that a run reads even when it resumes from a checkpoint."""
        starts = self.bases.values() if self._needs_start else ()
        frozen = [model.source for model in self.frozen_models.values()]
        return [source for source in (*starts, self.adapters, self.reference, *frozen) if source]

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
        spec = copy(self)
        spec.task, spec.architecture = task, task.with_head(self.architecture)
        for derived in ("data_context", "description"):
            vars(spec).pop(derived, None)
        return spec

    @property
    def _needs_start(self) -> bool:
        """Tell whether the starting weights are a base, the reference, or the exact values of NeVA's frozen parts."""
        config = self.given_config
        is_reference = has_first_pass(self.objective) and config.reference_path is None
        return bool(config.peft.lora) or is_reference or isinstance(config.options, NevaOptions)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        named = self.config.tokenizer
        source = self.source_of(WORD_EMBEDDINGS)
        if source is not None and not self.names_a_tokenizer:
            tokenizer = with_special_tokens((self.adapters or source).tokenizer(), {}, named.num_sentinel_tokens or 0)
            add_stop_ids(tokenizer, source.stop_ids)
        else:
            sentinels = self.task.sentinels if named.num_sentinel_tokens is None else named.num_sentinel_tokens
            tokenizer = with_special_tokens(configured_tokenizer(named), self.task.special_tokens, sentinels)
        return self._configured(tokenizer)

    def _configured(self, tokenizer: Tokenizer) -> Tokenizer:
        self.task.configure_tokenizer(tokenizer)
        data = self.config.data
        if isinstance(data, RecordData) and data.train_ds.prompt_template is not None:
            set_prompt_template(tokenizer, data.train_ds.prompt_template)
        return tokenizer

    @property
    def names_a_tokenizer(self) -> bool:
        return self.config.tokenizer.library is not None or self.config.tokenizer.type is not None

    def _read_generation_defaults(self) -> dict[str, Any]:
        source = self.source_of(WORD_EMBEDDINGS)
        defaults = (self.adapters and self.adapters.generation_defaults) or (source and source.generation_defaults)
        # Under another tokenizer, the source's ids mean other tokens.
        return {
            key: value
            for key, value in (defaults or {}).items()
            if not (self.names_a_tokenizer and key.endswith(_KEYS_WITH_IDS))
        }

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
        )

    def _with_adapters_decided(self, config: ModelConfig) -> ModelConfig:
        """Decide all keys under `model.peft.lora_tuning` that can be decided without reading weights."""
        tokens = config.peft.lora_tuning.trainable_tokens
        if any(isinstance(token, str) for token in tokens or ()):
            config = with_tuning(config, trainable_tokens=named_token_ids(tokens or (), self.tokenizer))
        elif tokens is None and self.adapters is None and self.source_of(WORD_EMBEDDINGS) is None:
            config = with_tuning(config, trainable_tokens=())
        size = self.architecture.vocab_size
        if (highest := max(config.peft.lora_tuning.filled().trainable_tokens, default=0)) >= size:
            raise IsotronError(
                f"model.peft.lora_tuning.trainable_tokens has the id {highest}, but the model has {size} tokens."
            )
        return with_shape(config, self.architecture, self.adapters)

    @cached_property
    def network_config(self) -> ModelConfig:
        """The config to build the network from. Its default token rows follow from the base's weights alone."""
        base = self.source_of(WORD_EMBEDDINGS)
        if base is None or self.config.peft.lora_tuning.trainable_tokens is not None:
            return self.config
        try:
            tokenizer = self.tokenizer
        except IsotronError:  # Weights without a tokenizer still give logits, and have no special tokens.
            return with_tuning(self.config, trainable_tokens=())
        ids = default_token_ids(base, self.architecture, tokenizer, uses_sentinels=self.task.sentinels > 0)
        return with_tuning(self.config, trainable_tokens=ids)

    def adapter_note(self) -> str | None:
        """Describe the adapters in a line for the run's log."""
        if (lora := self.network_config.peft.lora) is None:
            return None
        note = f"LoRA: rank {lora.adapter_dim}, target_modules [{', '.join(lora.target_modules)}]"
        if not lora.trainable_tokens:
            return note
        names = [self.tokenizer.backend.convert_ids_to_tokens(each) or each for each in lora.trainable_tokens]
        return f"{note}, and the rows of the tokens {first_few(list(map(printable, names)), 4)}"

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
    def trained_against(self) -> Source[Any] | RandomStart | None:
        """The reference that the restored model was trained against, if that is known. It is opened on first use."""
        return recorded_reference(self.source, self.adapters)

    def load_split(self, split: Split) -> Mixture:
        return self.task.load_split(split, self.data_context)

    def samples_to_score(self, records: Iterable[Mapping[str, Any]], prompt_template: str | None) -> list[Sample]:
        return self.task.samples_to_score(as_records(records), prompt_template, self.data_context)

    def initial_weights(self) -> WeightSource:
        opened: dict[str | None, WeightSource] = {None: self._random_weights(self.config)}

        def weight(name: str, shape: torch.Size) -> LazyTensor:
            if self.adapters and name in self.adapters.own_tensors:
                return self.adapters.own_tensors[name]
            source = None if is_adapter(name) else self.source_of(name)
            if source and source.name not in opened:
                opened[source.name] = source.weights()
            return opened[source.name if source else None](name, shape)

        return weight

    def _random_weights(self, config: ModelConfig) -> WeightSource:
        depth = max(stack.num_layers for stack in self.architecture.stacks().values())
        size = self.architecture.vocab_size
        return random_weights(
            config, depth, lambda: shards_without_storage(self.build_chunk, self.network_config, size)
        )

    def reference_weights(self, is_only_scored: bool = False) -> WeightSource | None:
        """Give the reference's weights, or None if they are the ones that the model starts from.

        A model that is scored as it was restored is compared with the reference that it was trained against.
        """
        reference: Source[Any] | RandomStart | None = self.reference
        if reference is None and is_only_scored and has_first_pass(self.objective):
            reference = self.trained_against
        if reference is None:
            return None
        if isinstance(reference, RandomStart):
            weights = self._random_weights(as_it_started(self.config, reference))
        else:
            weights = reference.weights()
        return lambda name, shape: LazyTensor.filled(shape, 0) if is_adapter(name) else weights(name, shape)

    def is_in_base(self, name: str) -> bool:
        """Whether an adapter-only save can leave the weight out, if it is not trained."""
        is_restored = self.source_of(name) is not None and not is_adapter(name)
        is_replaced = self.adapters is not None and name in self.adapters.own_tensors
        return self.config.peft.lora is not None and is_restored and not is_replaced


def _names_a_base(config: ModelConfig, adapters_path: str) -> bool:
    start = config.restore_from_path or adapters_path
    return place_of(start) != place_of(adapters_path) or config.options.names_pretrained_parts


def _merged(defaults: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    groups = {key for key in values.keys() & defaults.keys() if isinstance(defaults[key], Mapping)}
    return {**defaults, **values, **{key: _merged(defaults[key], values[key]) for key in groups}}
