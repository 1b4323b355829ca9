"""Opens a stored model of whichever kind, for commands that are given only a path."""

from typing import Any

import torch

from isotron.configs.job import parse_model_alone
from isotron.convert.lazy import LazyTensor
from isotron.convert.saved_model import Description
from isotron.convert.source import open_any
from isotron.engine.without_storage import shards_without_storage
from isotron.errors import IsotronError
from isotron.models import MegatronBertModel, MegatronGPTModel, MegatronNevaModel, MegatronT5Model
from isotron.models.base import MegatronModel, spec_class_of
from isotron.specs.base import ModelSpec

_KEY = "the model's path"
_CLASSES: dict[str, type[MegatronModel]] = {
    "gpt": MegatronGPTModel,
    "bert": MegatronBertModel,
    "t5": MegatronT5Model,
    "neva": MegatronNevaModel,
}


def restore_any(name: str, device: str | None = None, dtype: str | None = None) -> MegatronModel:
    description = open_any(name, _KEY).description
    return _class_of(name, description).restore_from(name, map_location=device, dtype=dtype)


def open_stored(name: str) -> ModelSpec[Any]:
    """With no network, and none of its weights read."""
    source = open_any(name, _KEY)
    spec_class = spec_class_of(_class_of(name, source.description))
    values = {"restore_from_path": name}
    return spec_class(parse_model_alone(values, spec_class.recipe_for(values)), source=source)


def stored_weights(spec: ModelSpec[Any], *, merged: bool = True) -> dict[str, LazyTensor]:
    """All of them in fp32, with any adapters merged or left out. Each has the shape that the network would need."""
    assert spec.source is not None
    source = spec.initial_weights() if merged else spec.source.unmerged_weights()
    weights = {}
    for shard in shards_without_storage(spec.build_chunk, spec.config, spec.architecture.vocab_size):
        weights[shard.name] = source(shard.name, shard.whole_shape).to(torch.float32)
        shard.require_fit(weights[shard.name])
    return weights


def _class_of(name: str, description: Description) -> type[MegatronModel]:
    if description.kind not in _CLASSES:
        raise IsotronError(f"{name} holds a {description.kind} model. Give a whole {', '.join(_CLASSES)} model.")
    return _CLASSES[description.kind]
