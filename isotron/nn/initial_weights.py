"""Random initial weights. Each has a random stream of its own, seeded by its name, and so is the same at any layout.

A module states how a weight starts when it creates it. If it does not, biases start at 0, other vectors at 1, and
matrices as `normal`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor, nn

from isotron.configs.model import Settings
from isotron.convert import lazy
from isotron.convert.lazy import Box, LazyTensor
from isotron.parallel.shards import WHOLE, Shard, Sharding, WeightSource, set_sharding
from isotron.seeding import derive_seed

_GROUP_SIZE = 16
"""torch generates normal numbers in groups of this size. Calls for whole groups give the same numbers as one call."""


@dataclass(frozen=True)
class WeightInit:
    """The input of an initializer: the whole shape of a weight, and its random stream."""

    shape: torch.Size
    seed: int
    std: float
    """The config's `init_method_std`."""
    num_layers: int

    def normal(self, std: float) -> LazyTensor:
        return LazyTensor(self.shape, torch.float32, _NormalStream(self.seed, self.shape).read).times(std)


Initializer = Callable[[WeightInit], LazyTensor]


def constant(value: float) -> Initializer:
    return lambda init: LazyTensor.filled(init.shape, value)


def normal(init: WeightInit) -> LazyTensor:
    return init.normal(init.std)


def residual_normal(init: WeightInit) -> LazyTensor:
    """Initialize a matrix whose output is added to the residual. As in Megatron, it is smaller in a deeper model."""
    return init.normal(init.std / (2 * init.num_layers) ** 0.5)


def set_initializer(parameter: Tensor, initializer: Initializer) -> None:
    """State how a parameter starts. `new_weight` calls this for the parameters that we create."""
    vars(parameter)["initializer"] = initializer


def new_weight(
    shape: Sequence[int], initializer: Initializer, sharding: Sharding = WHOLE, dtype: torch.dtype | None = None
) -> nn.Parameter:
    """Create a parameter without values. `shape` is that of this rank's shard."""
    parameter = nn.Parameter(torch.empty(shape, dtype=dtype))
    set_initializer(parameter, initializer)
    set_sharding(parameter, sharding)
    return parameter


def random_weights(settings: Settings, num_layers: int, list_shards: Callable[[], Iterable[Shard]]) -> WeightSource:
    """Make the source of a network's initial weights. `list_shards` is called only once a weight is needed."""
    shards = cache(lambda: {shard.name: shard for shard in list_shards()})

    def initial_weight(name: str, shape: torch.Size) -> LazyTensor:
        shard = shards()[name]
        default = constant(0) if name.endswith("bias") else constant(1) if len(shape) == 1 else normal
        initializer = getattr(shard.parameter, "initializer", default)
        init = WeightInit(shape, derive_seed(settings.seed, "weights", name), settings.init_method_std, num_layers)
        if shard.experts is None:
            return initializer(init)
        # Each expert has its own stream, so that a rank generates only the experts that it holds.
        seeds = [derive_seed(settings.seed, "weights", name, expert) for expert in range(shape[0])]
        return lazy.stacked([initializer(replace(init, shape=torch.Size(shape[1:]), seed=seed)) for seed in seeds])

    return initial_weight


class _NormalStream:
    """Generates `torch.randn(shape)` a few rows at a time. Reading from front to back is fastest."""

    def __init__(self, seed: int, shape: torch.Size) -> None:
        self._seed = seed
        self._shape = shape
        self._restart()

    def _restart(self) -> None:
        self._generator = torch.Generator().manual_seed(self._seed)
        self._generated = 0
        self._latest: Tensor = torch.zeros(0, dtype=torch.float32)

    def read(self, box: Box) -> Tensor:
        row = math.prod(self._shape[1:])
        start = box[0].start * row
        stop = box[0].stop * row
        if start < self._generated - len(self._latest):
            self._restart()
        while self._generated < stop:
            kept = self._latest[max(len(self._latest) - (self._generated - start), 0) :]
            self._latest = torch.cat([kept, self._generate(stop - self._generated)])
        first = len(self._latest) - (self._generated - start)
        end = first + stop - start
        rows = self._latest[first:end].view(-1, *self._shape[1:])
        # A save has every weight's stream open at once, so keep only the last row, where the next read may start.
        self._latest = self._latest[max(end - row, 0) :].clone()
        return rows[(slice(None), *box[1:])]

    def _generate(self, wanted: int) -> Tensor:
        """Generate the next numbers in whole groups, up to a block of them."""
        left = self._shape.numel() - self._generated
        run = -(-min(wanted, lazy.BLOCK_ELEMENTS) // _GROUP_SIZE) * _GROUP_SIZE
        count = run if left >= run + _GROUP_SIZE else left
        self._generated += count
        return torch.randn(count, generator=self._generator, dtype=torch.float32)
