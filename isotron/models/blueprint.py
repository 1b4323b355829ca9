"""A model before it has any weights: its checked config, its architecture, its tokenizer and its data."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from isotron.configs.architecture import Architecture, conflicts, parse_architecture
from isotron.configs.data import CorpusData, Split
from isotron.configs.job import BAD_CONFIG, RECIPES
from isotron.configs.model import parse_model
from isotron.configs.nemo import translate
from isotron.configs.objective import build_objective
from isotron.configs.peft import is_adapter
from isotron.configs.section import flatten, plain
from isotron.convert.saved_model import Description
from isotron.convert.source import Source, open_source
from isotron.data.context import DataContext
from isotron.data.encoding import Encoder
from isotron.data.masks import MaskMonitor
from isotron.data.record_sets import RecordSet, encode_records
from isotron.data.samples import Mixture, Sample
from isotron.data.tokenizer import Tokenizer, add_stop_ids, configured_tokenizer, load_tokenizer, with_special_tokens
from isotron.engine.layers import Stage
from isotron.engine.shards import WORD_EMBEDDINGS, WeightSource, random_weights
from isotron.errors import raise_problems
from isotron.losses import KTO, Objective
from isotron.models.companions import open_adapters, open_reference
from isotron.models.inputs import as_records

A = TypeVar("A", bound=Architecture)


class Blueprint(Generic[A]):
    """Each kind of model gives its `kind` and the first four methods, and may change what comes up to `__init__`."""

    kind: ClassVar[str]
    special_tokens: Mapping[str, str] = {}
    """By role, for a tokenizer that lacks them."""
    sentinels = 0
    reports_terms = False
    """Whether each term of the loss is logged apart too, with its accuracy."""

    @classmethod
    def recipe(cls, values: Mapping[str, Any]) -> str:
        """The recipe whose keys `values`, the keys under `model`, are."""
        raise NotImplementedError

    def load_split(self, split: Split) -> Mixture:
        raise NotImplementedError

    def record_encoder(self, prompt_template: str | None) -> Encoder:
        """For records that the caller hands to `score`."""
        raise NotImplementedError

    def build_chunk(self, stage: Stage) -> nn.Module:
        raise NotImplementedError

    def default_shape(self) -> dict[str, Any]:
        """The architecture keys of a model that is not restored, where the user sets none."""
        return {"vocab_size": self.tokenizer.vocab_size, "max_position_embeddings": self.config.data.sequence_length}

    def adapted(self, architecture: A) -> A:
        """With what the config's options change, even in a restored model."""
        return architecture

    def source_of(self, name: str) -> Source[Any] | None:
        """Where the weight of that name comes from. None is a random draw."""
        return self.source

    def prompted_as_in_training(self, tokenizer: Tokenizer) -> None:
        """Tell the tokenizer how the data is laid out, so that a saved model remembers."""

    def warnings(self) -> Iterable[str]:
        return ()

    def samples_of(self, records: Iterable[Mapping[str, Any]], prompt_template: str | None) -> list[Sample]:
        encoder = self.record_encoder(prompt_template)
        if not (given := as_records(records)):
            return []
        rows = RecordSet(encode_records("records", given, encoder), encoder, self.data_context)
        MaskMonitor("warn", logging.getLogger("isotron").warning).review(rows)
        return [rows.sample(index, None) for index in range(len(rows))]

    def __init__(self, cfg: Mapping[str, Any], objective: Objective | None = None) -> None:
        recipe = self.recipe(plain(cfg))
        translation, schema = translate({"model": plain(cfg)}, recipe, has_defaults=True), RECIPES[recipe].schema
        values, problems = translation.values.get("model"), translation.problems
        self.config = config = parse_model(values, schema, problems)
        raise_problems(BAD_CONFIG, problems)
        self.objective = build_objective(config.objective, objective, config.loss.reduction)
        # A run's folder follows from its config, which knows nothing of an objective that is handed in.
        attributes = vars(objective) if objective else {}
        self._given_settings = {name: x for name, x in attributes.items() if isinstance(x, str | int | float)}
        if isinstance(self.objective, KTO) and not getattr(config.data, "answer_only_loss", True):
            problems.append("KTO tells prompts from completions by the mask, so it needs model.data.answer_only_loss.")
        if isinstance(config.data, CorpusData) and (self.objective.fields or self.objective.pairs):
            problems.append(f"{type(self.objective).__name__} needs records, but this recipe reads a corpus.")
        elif self.objective.pairs and self.kind != "gpt":
            problems.append(f"{type(self.objective).__name__} needs pairs, which only GPT reads.")
        architecture_schema = cast(type[A], schema.architecture)
        self.source: Source[A] | None = None
        if config.restore_from_path is None:
            shape = _merged(self.default_shape(), config.architecture)
            architecture = parse_architecture(architecture_schema, shape, BAD_CONFIG)
        else:
            self.source = open_source(config.restore_from_path, self.kind, architecture_schema)
            architecture = self.source.architecture
            problems += conflicts(config.architecture, architecture)
        self.architecture = architecture = self.adapted(architecture)
        raise_problems(BAD_CONFIG, [*problems, *architecture.problems(), *config.misfits(architecture)])
        self._adapters = open_adapters(config.peft, self.source, architecture)
        self._reference = open_reference(config.reference_path, self.objective, self.kind, architecture)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        named, source = self.config.tokenizer, self.source_of(WORD_EMBEDDINGS)
        if source is not None and named.library is None and named.type is None:
            folder = (self._adapters or source).folder
            tokenizer = with_special_tokens(load_tokenizer(folder), {}, named.num_sentinel_tokens or 0)
            add_stop_ids(tokenizer, source.stop_ids)
        else:
            sentinels = self.sentinels if named.num_sentinel_tokens is None else named.num_sentinel_tokens
            tokenizer = with_special_tokens(configured_tokenizer(named), self.special_tokens, sentinels)
        self.prompted_as_in_training(tokenizer)
        return tokenizer

    @cached_property
    def data_context(self) -> DataContext:
        architecture = self.architecture
        return DataContext(
            self.tokenizer,
            self.config.seed,
            architecture.vocab_size,
            architecture.max_position_embeddings,
            architecture.has_learned_positions,
            fields=tuple(self.objective.fields),
            flags=("label",) if isinstance(self.objective, KTO) else (),
            cache_folder=self.config.data.index_mapping_dir,
        )

    @cached_property
    def description(self) -> Description:
        lora = self.config.peft.lora
        base = self.source.as_base() if lora and self.source else None
        return Description(self.kind, asdict(self.architecture), asdict(lora) if lora else None, base)

    def initial_weights(self) -> WeightSource:
        depth = max(stack.num_layers for stack in self.architecture.stacks().values())
        opened: dict[str | None, WeightSource] = {None: random_weights(self.config, depth)}

        def weight(name: str, shape: torch.Size) -> Tensor:
            if self._adapters and name in self._adapters.own_tensors.names:
                return self._adapters.own_tensors[name]
            source = None if is_adapter(name) else self.source_of(name)
            if source and source.name not in opened:
                opened[source.name] = source.weights()
            return opened[source.name if source else None](name, shape)

        return weight

    def reference_weights(self) -> WeightSource | None:
        if self._reference is None:
            return None
        weights = self._reference.weights()
        return lambda name, shape: torch.zeros(shape) if is_adapter(name) else weights(name, shape)

    def is_in_base(self, name: str) -> bool:
        """Whether an adapter-only save can leave the weight out, if it is not trained."""
        is_restored = self.source is not None and self.source_of(name) is self.source and not is_adapter(name)
        is_replaced = self._adapters is not None and name in self._adapters.own_tensors.names
        return self.config.peft.lora is not None and is_restored and not is_replaced

    def identity(self, training_data: Mixture) -> dict[str, Any]:
        """What a run cannot change and still be the same run, under the names that an error should use."""
        identity = {
            **flatten(asdict(self.config.options), "model"),
            **flatten(asdict(self.architecture), "model"),
            "model.restore_from_path": self.config.restore_from_path,
            "model.restore_from_path (its weights)": self.source and self.source.fingerprint,
            **flatten(asdict(self.config.peft), "model.peft"),
            "model.peft.restore_from_path (its weights)": self._adapters and self._adapters.fingerprint,
            "model.reference_path (its weights)": self._reference and self._reference.fingerprint,
            "model.objective": type(self.objective).__name__,
            **flatten(self._given_settings, type(self.objective).__name__),
            "model.loss.reduction": self.config.loss.reduction,
            "model.seed": self.config.seed,
            "model.global_batch_size": self.config.global_batch_size,
            "model.data (shuffle)": training_data.shuffle,
            "model.data (drop_last)": training_data.drop_last,
            "model.data (blend weights)": training_data.weights,
            "model.data (the training samples)": [each.fingerprint()[:16] for each in training_data.sets],
        }
        return json.loads(json.dumps(identity))  # As it will read once stored.


def _merged(defaults: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    groups = {key for key in values.keys() & defaults.keys() if isinstance(defaults[key], Mapping)}
    return {**defaults, **values, **{key: _merged(defaults[key], values[key]) for key in groups}}
