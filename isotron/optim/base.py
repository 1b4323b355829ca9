"""The optimizer interface. To add an optimizer, subclass `Optimizer` in a new file and list it in `OPTIMIZERS`."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from isotron.configs.model import OPTIMIZERS, OptimizerConfig
from isotron.parallel.shards import Shard


@dataclass(frozen=True)
class MasterWeight:
    """The part of a weight that this rank updates. Its tensors are all fp32, and of one shape.

    That is the shape of the shard's parameter, so `shard.join` and `shard.cut` convert to and from the whole matrix.
    The distributed optimizer gives a flat range of it instead, which suits only elementwise updates.
    """

    shard: Shard
    value: Tensor
    grad: Tensor
    """Summed over the global batch, unscaled and clipped."""
    state: dict[str, Tensor]


@dataclass(frozen=True)
class Optimizer(ABC):
    """An update rule. `MegatronOptimizer` keeps its state, and does everything that all optimizers share."""

    config: OptimizerConfig

    @abstractmethod
    def state_names(self, weight: str, whole_shape: torch.Size) -> Sequence[str]:
        """Name the tensors to keep for a weight. Each has its shape, starts at zero and is saved as `STATE.WEIGHT`."""

    @abstractmethod
    def update(self, weights: Sequence[MasterWeight], lr: float, weight_decay: float, step: int) -> None:
        """Change the weights' values and state in place. `step` counts the updates from 1, without skipped ones."""


def choose_optimizer(config: OptimizerConfig) -> Optimizer:
    return pkgutil.resolve_name(OPTIMIZERS[config.name])(config)
