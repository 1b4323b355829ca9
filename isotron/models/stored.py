"""Opens a stored model of whichever kind, for commands that are given only a path."""

from typing import Any

import torch

from isotron.convert.lazy import LazyTensor
from isotron.engine.without_storage import shards_without_storage
from isotron.models import MegatronBertModel, MegatronGPTModel, MegatronNevaModel, MegatronT5Model
from isotron.models.base import MegatronModel
from isotron.specs.base import ModelSpec
from isotron.specs.kinds import open_whole

_CLASSES: dict[str, type[MegatronModel]] = {
    "gpt": MegatronGPTModel,
    "bert": MegatronBertModel,
    "t5": MegatronT5Model,
    "neva": MegatronNevaModel,
}


def restore_any(name: str, device: str | None = None, dtype: str | None = None) -> MegatronModel:
    return _CLASSES[open_whole(name).description.kind].restore_from(name, map_location=device, dtype=dtype)


def stored_weights(spec: ModelSpec[Any], *, merged: bool = True) -> dict[str, LazyTensor]:
    """All of them in fp32, with any adapters merged or left out. Each has the shape that the network would need."""
    assert spec.source is not None
    source = spec.initial_weights() if merged else spec.source.unmerged_weights()
    weights = {}
    for shard in shards_without_storage(spec.build_chunk, spec.config, spec.architecture.vocab_size):
        weights[shard.name] = source(shard.name, shard.whole_shape).to(torch.float32)
        shard.require_fit(weights[shard.name])
    return weights
