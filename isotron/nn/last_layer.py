"""Runs a stack's last layer only at the positions that the loss reads.

Nothing attends to that layer's output. So it needs every token's key and value, but attention, its projection and the
MLP only for the supervised queries. A classifier has one of those in each sample.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotron.data.batching.micro_batches import MicroBatch, Targets
from isotron.data.batching.transfer import to_device
from isotron.nn.current import Current
from isotron.nn.dropout import Dropout

_MAX_KEPT_SHARE = 0.9
"""The largest share of positions for which selecting them saves more than it costs."""


class LastLayer:
    """Hooks into the last layer of `stack`. Until `narrow` is called, the layer runs at every position."""

    def __init__(self, stack: Any, is_causal: bool) -> None:
        layer = stack.layers[-1]
        self._is_causal = is_causal
        can_skip = layer.self_attention.can_skip_positions and layer.mlp.can_skip_positions
        # Sequence parallelism spreads the positions evenly over ranks.
        self._can_narrow = can_skip and not stack.config.sequence_parallel
        self._columns: Current[Tensor | None] = Current(None, nn.ModuleList([stack]))
        self._mask: Current[Tensor | None] = Current(None, nn.ModuleList([stack]))
        if self._can_narrow:
            layer.self_attention.core_attention.register_forward_pre_hook(self._pick_queries)
        layer.self_attn_bda.columns = self._columns
        self._layer = layer

    def narrow(self, batch: MicroBatch | None, mask: Tensor) -> None:
        """Set the positions for the next pass, and for its backward pass. None stands for all positions."""
        self._columns.value = self._mask.value = None
        if batch is None or not self._can_narrow or not batch.rows.is_packed or batch.rows.is_ring:
            return
        # Without any supervised position, one is kept, so that no kernel gets an empty input.
        needed = batch.supervised_columns.numpy() if len(batch.supervised_columns) else np.zeros(1, int)
        columns, table = _narrowed(mask.numpy(), needed, self._is_causal)
        if len(columns) <= _MAX_KEPT_SHARE * batch.rows.tokens.numel():
            self._columns.value = to_device(torch.from_numpy(columns), batch.rows.tokens.device)
            self._mask.value = torch.from_numpy(table)
            for name, site in self._layer.named_modules():  # Adapters add their sites after the network is built.
                if isinstance(site, Dropout) and "linear_qkv" not in name:
                    site.columns = self._columns

    def located(self, targets: Targets) -> Targets:
        """Make the targets' index point into the output of the latest pass."""
        return replace(targets, index=self.located_index(targets.index))

    def located_index(self, index: Tensor) -> Tensor:
        columns = self._columns.value
        return index if columns is None else torch.searchsorted(columns, index)

    def _pick_queries(self, attention: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Any, ...] | None:
        if self._columns.value is None:
            return None
        query, key, value, _, *rest = inputs
        return query.index_select(0, self._columns.value), key, value, self._mask.value, *rest


def _narrowed(table: np.ndarray, needed: np.ndarray, is_causal: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns to keep, and the table of blocks for just those queries. `needed` is sorted.

    A causal block's queries must be its last keys, so it keeps all from its first needed query to its last. So does
    a block that counts its trailing keys, since its queries must be consecutive.
    """
    kept = []
    lines = []
    prefixes = []
    first = 0
    for row, count, start, stop, *trailing in table.tolist():
        if not count:
            prefixes.append([row, count, start, stop])
            continue
        own = needed[needed.searchsorted(first) : needed.searchsorted(first + count)]
        first += count
        if len(own):
            kept.append(np.arange(own[0], own[-1] + 1) if is_causal or trailing else own)
            dropped = first - 1 - own[-1]
            ending = [stop - dropped] if is_causal else [stop, *(keys + dropped for keys in trailing)]
            lines += [*prefixes, [row, len(kept[-1]), start, *ending]]
        prefixes = []
    return np.concatenate(kept), np.array(lines)
