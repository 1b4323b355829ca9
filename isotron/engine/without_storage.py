"""Builds a network with no storage behind its weights, to learn their names and shapes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from isotron.configs.layout import Layout
from isotron.configs.model import ModelConfig
from isotron.engine.local_model import build_chunks
from isotron.nn.backend import Backend
from isotron.nn.layers import Stage
from isotron.parallel.groups import Groups
from isotron.parallel.shards import Shard, find_shards


def shards_without_storage(
    build_chunk: Callable[[Stage], nn.Module], config: ModelConfig, vocab_size: int
) -> list[Shard]:
    """List the whole weights of the unsplit network, whatever the layout in `config`."""
    config = replace(config, **vars(Layout()))
    groups = Groups.alone()
    with torch.device("meta"), _OnMeta():
        chunks = build_chunks(build_chunk, config, groups, torch.device("cpu"), torch.float32, Backend())
    return find_shards(chunks, vocab_size, groups.tensor)


class _OnMeta(TorchFunctionMode):
    """Moves new tensors to the meta device. megatron-core names its weights' device, which overrides a default."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **kwargs | {"device": "meta"} if func in (torch.empty, torch.zeros) else kwargs)
