"""Dropout whose masks do not depend on how a batch is split.

No generator keeps a state. Whether a value is dropped follows from the step's seed, the site, the sample's number in
the global batch, the token's place in the sample, and the channel in the unsplit layer.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from isotron.data.batching.micro_batches import PLACE_BITS, MicroBatch
from isotron.nn import kernels
from isotron.nn.current import Current
from isotron.parallel import mcore
from isotron.seeding import derive_seed


class Dropout(nn.Module):
    """One place in a network that drops values. `DropoutSites` gives it its name and its micro-batch."""

    name: str
    sites: "DropoutSites"
    columns: Current[Tensor | None] | None = None
    """The positions at which a stack's last layer runs, if this site is in that layer."""

    def __init__(self, prob: float, *, splits_sequence: bool = False, of_source: bool = False) -> None:
        """Set `of_source` if the site sees the tokens of an encoder-decoder's source."""
        super().__init__()
        self.prob = prob
        self.splits_sequence = splits_sequence
        self.of_source = of_source

    @property
    def is_active(self) -> bool:
        return self.training and self.prob > 0

    def forward(self, values: Tensor, first_channel: int = 0) -> Tensor:
        """Apply dropout to `[length, rows, channels]`."""
        if not self.is_active:
            return values
        places = self._places().T
        if self.splits_sequence:
            places = places.chunk(self.sites.group.size())[self.sites.group.rank()]
        return self._mask(places).apply(values, first_channel)

    def at(self, index: Tensor, values: Tensor) -> Tensor:
        """Apply dropout to `[positions, channels]`. `index` locates those positions in the flattened rows."""
        return self._mask(self._places().flatten()[index]).apply(values) if self.is_active else values

    def for_heads(self, num_heads: int) -> "Mask":
        """Make attention's mask, `[heads, queries]` with all rows joined. A channel is a key's place in its segment."""
        places = self._places().flatten()
        first = self.sites.group.rank() * num_heads
        heads = torch.arange(first, first + num_heads, device=places.device)
        return self._mask(places + (heads[:, None] << PLACE_BITS))

    def _places(self) -> Tensor:
        draw = self.sites.draw
        places = draw.source_places if self.of_source else draw.places
        columns = None if self.columns is None else self.columns.value
        return places if columns is None else places.index_select(1, columns)

    def _mask(self, places: Tensor) -> "Mask":
        return Mask(places, derive_seed(self.sites.draw.seed, self.name), self.prob)


@dataclass(frozen=True)
class Mask:
    """A mask that is generated when needed, and never stored. Each entry of `places` names one vector of channels."""

    places: Tensor
    seed: int
    prob: float

    def apply(self, values: Tensor, first_channel: int = 0) -> Tensor:
        return _Dropped.apply(values, self, first_channel)

    def of_queries(self, start: int, stop: int) -> "Mask":
        return Mask(self.places[:, start:stop], self.seed, self.prob)


class _Dropped(torch.autograd.Function):
    """Dropout whose backward pass generates the mask again."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: Mask, first_channel: int) -> Tensor:
        ctx.arguments = mask.places, mask.seed, first_channel, mask.prob
        return kernels.dropout(values, *ctx.arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return kernels.dropout(grads[0], *ctx.arguments), None, None


@dataclass(frozen=True)
class _Draw:
    seed: int
    places: Tensor
    source_places: Tensor
    """The places of an encoder's tokens: those of the source if there is one, else `places`."""


class DropoutSites:
    """All of a rank's dropout sites, and the micro-batch that they now make masks for."""

    def __init__(self, chunks: nn.ModuleList, tensor_group: ProcessGroup) -> None:
        self.group = tensor_group
        self._draw = Current(_Draw(0, torch.empty(0), torch.empty(0)), chunks)
        for chunk in chunks:
            for name, module in chunk.named_children():
                if isinstance(module, Dropout):
                    self._add(module, name)
                elif isinstance(module, mcore.TransformerBlock):
                    self._add_stack(module, name)

    @property
    def draw(self) -> _Draw:
        return self._draw.value

    def draw_for(self, batch: MicroBatch, seed: int) -> None:
        self._draw.value = _Draw(seed, batch.rows.places, (batch.source or batch.rows).places)

    def _add_stack(self, stack: Any, stack_name: str) -> None:
        for layer in stack.layers:
            for name, module in layer.named_modules():
                if isinstance(module, Dropout):
                    module.of_source |= stack_name == "encoder"
                    self._add(module, f"{stack_name}.{layer.layer_number}.{name}")

    def _add(self, site: Dropout, name: str) -> None:
        site.name = name
        site.sites = self
