"""Runs a network one token at a time, with the keys and values of earlier tokens kept."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotron.data.micro_batches import MicroBatch, unweighted_batch
from isotron.data.samples import FILLER, Sample
from isotron.engine.attention import CoreAttention, KeyValueCache, causal_mask
from isotron.engine.step import Engine


class Decoder:
    """`logits` are those of each row's next token. Prompts are padded on the left, so that all rows end together."""

    def __init__(self, network: Any, batch: MicroBatch, caches: Sequence[KeyValueCache]) -> None:
        self._network, self._caches, rows = network, caches, batch.rows
        self._window = network.window_size
        self._positions, self._is_real = rows.positions[:, -1:], (rows.segments != FILLER).to(rows.tokens.device)
        self._has_padding = bool((rows.segments == FILLER).any())
        hidden, self._context = network.start_decoding(batch, causal_mask(rows, self._window))
        self.logits = network.word_logits(hidden[:, -1]).float()

    def advance(self, tokens: Tensor) -> None:
        self._positions = self._positions + 1
        self._is_real = torch.nn.functional.pad(self._is_real, (0, 1), value=True)
        if self._window:
            self._is_real[:, : -self._window] = False
        mask = self._is_real[:, None, None] if self._has_padding or self._window else None
        hidden = self._network.go_on_decoding(tokens[:, None], self._positions, mask, self._context)
        self.logits = self._network.word_logits(hidden[:, -1]).float()

    def keep(self, rows: Tensor) -> None:
        """Finished rows cost nothing from here on."""
        self._positions, self._is_real = self._positions[rows], self._is_real[rows]
        self._context = None if self._context is None else self._context[rows]
        for cache in self._caches:
            cache.keep(rows)


@contextmanager
def decoding(engine: Engine, prompts: Sequence[Sample]) -> Iterator[Decoder]:
    with engine.inference() as network, torch.inference_mode():
        attentions = [module for module in network.decoder.modules() if isinstance(module, CoreAttention)]
        caches = [KeyValueCache() for _ in attentions]
        length = max(len(prompt.tokens) for prompt in prompts)
        batch = unweighted_batch([_left_padded(prompt, length) for prompt in prompts]).to(engine.device)
        try:
            for attention, cache in zip(attentions, caches, strict=True):
                attention.cache = cache
            yield Decoder(network, batch, caches)
        finally:
            for attention in attentions:
                attention.cache = None


def _left_padded(prompt: Sample, length: int) -> Sample:
    positions = np.arange(len(prompt.tokens) - length, len(prompt.tokens))
    tokens = np.pad(prompt.tokens, (length - len(prompt.tokens), 0))
    return replace(prompt, tokens=tokens, positions=positions.clip(min=0), segments=np.where(positions < 0, FILLER, 0))
