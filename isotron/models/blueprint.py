"""A model before it has any weights: its checked config, its architecture, its tokenizer and its data."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn

from isotron.configs.architecture import Architecture, conflicts, parse_architecture
from isotron.configs.data import DataConfig, Split
from isotron.configs.job import BAD_CONFIG
from isotron.configs.model import parse_model
from isotron.configs.section import flatten, plain
from isotron.convert.source import Source, open_source
from isotron.data.context import DataContext
from isotron.data.samples import Mixture
from isotron.data.tokenizer import Tokenizer, configured_tokenizer, load_tokenizer
from isotron.engine.layers import Stage
from isotron.engine.shards import WeightSource, random_weights
from isotron.errors import raise_problems

A = TypeVar("A", bound=Architecture)


class Blueprint(Generic[A]):
    """Each kind of model fills in the two attributes and the first three methods."""

    kind: ClassVar[str]
    architecture_schema: type[A]

    @classmethod
    def data_schema(cls, data_keys: Mapping[str, Any]) -> type[DataConfig]:
        raise NotImplementedError

    def load_split(self, split: Split) -> Mixture:
        raise NotImplementedError

    def build_chunk(self, stage: Stage) -> nn.Module:
        raise NotImplementedError

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        values, problems = plain(cfg), list[str]()
        data = values.get("data")
        data_schema = self.data_schema(data if isinstance(data, Mapping) else {})
        self.config = config = parse_model(values, self.architecture_schema, data_schema, problems)
        raise_problems(BAD_CONFIG, problems)

        self.source: Source[A] | None = None
        if config.restore_from_path is None:
            sizes = {"vocab_size": self.tokenizer.vocab_size, "max_position_embeddings": config.data.sequence_length}
            self.architecture = parse_architecture(
                self.architecture_schema, sizes | {**config.architecture}, BAD_CONFIG
            )
        else:
            self.source = open_source(config.restore_from_path, self.kind, self.architecture_schema)
            self.architecture = self.source.architecture
            problems += conflicts(config.architecture, self.architecture)
        raise_problems(BAD_CONFIG, [*problems, *config.misfits(self.architecture)])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        named = self.config.tokenizer
        if self.source is not None and named.library is None and named.type is None:
            return load_tokenizer(self.source.folder)
        return configured_tokenizer(named)

    @property
    def data_context(self) -> DataContext:
        architecture = self.architecture
        return DataContext(
            self.tokenizer,
            self.config.seed,
            architecture.vocab_size,
            architecture.max_position_embeddings,
            architecture.has_learned_positions,
        )

    def initial_weights(self) -> WeightSource:
        if self.source is not None:
            return self.source.weights()
        depth = max(stack.num_layers for stack in self.architecture.stacks().values())
        return random_weights(self.config.seed, self.config.init_method_std, depth)

    def identity(self, training_data: Mixture) -> dict[str, Any]:
        """What a run cannot change and still be the same run, under the names that an error should use."""
        identity = {
            **flatten(asdict(self.architecture), "model"),
            "model.restore_from_path": self.config.restore_from_path,
            "model.seed": self.config.seed,
            "model.global_batch_size": self.config.global_batch_size,
            "model.data (shuffle)": training_data.shuffle,
            "model.data (drop_last)": training_data.drop_last,
            "model.data (blend weights)": training_data.weights,
            "model.data (the training samples)": [each.fingerprint()[:16] for each in training_data.sets],
        }
        return json.loads(json.dumps(identity))  # As it will read once stored.
