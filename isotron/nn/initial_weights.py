"""Megatron's initialisation, with each tensor drawn from a stream of its own name."""

import math

import torch
from torch import Tensor

from isotron.configs.model import Settings
from isotron.configs.peft import TOKEN_ROWS, is_adapter
from isotron.convert import lazy
from isotron.convert.lazy import Box, LazyTensor
from isotron.parallel.shards import WeightSource
from isotron.seeding import derive_seed

_DRAWN_TOGETHER = 16
"""torch makes normal numbers in groups of this size. Runs of whole groups give what one draw of all would."""


def random_weights(settings: Settings, num_layers: int, has_zero_centered_norms: bool = False) -> WeightSource:
    def spread(name: str, shape: torch.Size) -> float:
        if is_adapter(name):
            lora = settings.peft.lora_tuning
            method = lora.column_init_method if name.endswith("a") else lora.row_init_method
            return {"xavier": (2 / sum(shape)) ** 0.5, "normal": 0.2, "zero": 0.0}[method]
        feeds_residual = name.endswith(("linear_proj.weight", "mlp.linear_fc2.weight", "experts.linear_fc2.weight"))
        return settings.init_method_std / ((2 * num_layers) ** 0.5 if feeds_residual else 1)

    def draw(name: str, shape: torch.Size) -> LazyTensor:
        if name.endswith(TOKEN_ROWS):
            return LazyTensor.filled(shape, 0)
        if name.endswith("bias") or len(shape) == 1:
            is_zero = name.endswith("bias") or (has_zero_centered_norms and name.startswith("decoder."))
            return LazyTensor.filled(shape, 0 if is_zero else 1)
        if len(shape) == 3 and ".experts." in name:  # A stream for each expert, so that a rank draws only its own.
            return lazy.stacked([normal(name, torch.Size(shape[1:]), expert) for expert in range(shape[0])])
        return normal(name, shape)

    def normal(name: str, shape: torch.Size, *expert: int) -> LazyTensor:
        stream = _NormalStream(derive_seed(settings.seed, "weights", name, *expert), shape)
        return LazyTensor(shape, torch.float32, stream.read).times(spread(name, shape))

    return draw


class _NormalStream:
    """`torch.randn(shape)`, a run of rows at a time. It is fastest when it is read from front to back."""

    def __init__(self, seed: int, shape: torch.Size) -> None:
        self._seed = seed
        self._shape = shape
        self._restart()

    def _restart(self) -> None:
        self._generator = torch.Generator().manual_seed(self._seed)
        self._drawn = 0
        self._latest: Tensor = torch.zeros(0, dtype=torch.float32)

    def read(self, box: Box) -> Tensor:
        row = math.prod(self._shape[1:])
        start = box[0].start * row
        stop = box[0].stop * row
        if start < self._drawn - len(self._latest):
            self._restart()
        while self._drawn < stop:
            kept = self._latest[max(len(self._latest) - (self._drawn - start), 0) :]
            self._latest = torch.cat([kept, self._draw(stop - self._drawn)])
        first = len(self._latest) - (self._drawn - start)
        end = first + stop - start
        rows = self._latest[first:end].view(-1, *self._shape[1:])
        # A save has every weight's stream open at once, so keep only the last row, where the next read may start.
        self._latest = self._latest[max(end - row, 0) :].clone()
        return rows[(slice(None), *box[1:])]

    def _draw(self, wanted: int) -> Tensor:
        """Draw the next numbers in whole groups, up to a block of them."""
        left = self._shape.numel() - self._drawn
        run = -(-min(wanted, lazy.BLOCK_ELEMENTS) // _DRAWN_TOGETHER) * _DRAWN_TOGETHER
        count = run if left >= run + _DRAWN_TOGETHER else left
        self._drawn += count
        return torch.randn(count, generator=self._generator, dtype=torch.float32)
