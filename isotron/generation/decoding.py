"""Runs a network one token at a time, with a cache in each token mixer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.splitter import unweighted_batch
from isotron.data.batching.transfer import to_device
from isotron.data.samples import FILLER, Sample
from isotron.engine.step import Engine
from isotron.generation.pipeline import as_one_network, whole_sequences
from isotron.nn.attention.masks import causal_mask, decoding_mask
from isotron.nn.sublayer import Cache, TokenMixer


class Decoder:
    """A batch that is being decoded, with the `logits` of each row's next token.

    Prompts are padded on the left, so that all rows end together.
    """

    def __init__(self, network: Any, batch: MicroBatch, caches: Sequence[Cache], peers: ProcessGroup) -> None:
        self._peers = peers
        self._network = network
        self._caches = caches
        rows = batch.rows
        self._positions = rows.positions[:, -1:]
        self._starts = (rows.segments == FILLER).sum(1)
        self._length = rows.tokens.shape[1]
        hidden, self._source_mask = network.prefill(batch, causal_mask(rows))
        self.logits = self._next_logits(hidden)

    def advance(self, tokens: Tensor) -> None:
        self._positions = self._positions + 1
        self._length += 1
        if window := self._network.window_size:
            self._starts = self._starts.clamp(min=self._length - window)
        mask = decoding_mask(self._starts, torch.full_like(self._starts, self._length))
        hidden = self._network.decode_step(tokens[:, None], self._positions, mask, self._source_mask)
        self.logits = self._next_logits(hidden)

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows, so that finished ones cost nothing from here on."""
        self._starts = self._starts[rows]
        if self._source_mask is not None:
            _, _, starts, stops = self._source_mask[rows].T
            self._source_mask = decoding_mask(starts, stops)
        on_device = to_device(torch.tensor(rows), self._positions.device)
        self._positions = self._positions[on_device]
        for cache in self._caches:
            cache.keep(on_device)

    def _next_logits(self, hidden: Tensor) -> Tensor:
        logits = self._network.word_logits(hidden[:, -1]).float()
        if self._peers.size() > 1:  # Expert ranks must finish together, even if they round differently.
            logits = logits.contiguous()
            dist.broadcast(logits, group=self._peers, group_src=0)
        return logits


@contextmanager
def decoding(engine: Engine, prompts: Sequence[Sample]) -> Iterator[Decoder]:
    """Start decoding the prompts. The tensor, expert and pipeline ranks of one replica must call it together."""
    with _cached(engine) as (network, caches), torch.inference_mode():
        yield Decoder(network, _batch_of(prompts, engine), caches, engine.groups.expert)


def all_logits(engine: Engine, sample: Sample) -> Tensor:
    """Compute the logits `[positions, vocabulary]` of one sample, on the same ranks as `decoding`."""
    with _cached(engine) as (network, _):
        batch = _batch_of([sample], engine)
        hidden, _ = network.prefill(batch, causal_mask(batch.rows))
        return network.word_logits(hidden[0])


@contextmanager
def _cached(engine: Engine) -> Iterator[tuple[Any, list[Cache]]]:
    """Yield the network and its caches, with every token mixer of the decoder set to decode."""
    # An encoder's stage has no decoder.
    decoders: list[Any] = [chunk.decoder for chunk in engine.chunks if chunk.decoder is not None]
    mixers = [module for decoder in decoders for module in decoder.modules() if isinstance(module, TokenMixer)]
    engine.wait_for_weights()
    with engine._evaluating(), whole_sequences(engine), ExitStack() as stack:
        yield as_one_network(engine), [stack.enter_context(mixer.decoding()) for mixer in mixers]


def _batch_of(prompts: Sequence[Sample], engine: Engine) -> MicroBatch:
    length = max(len(prompt.tokens) for prompt in prompts)
    if engine.groups.pipeline.rank() > 0:  # Only the first stage looks at pictures.
        prompts = [replace(prompt, images=()) for prompt in prompts]
    return unweighted_batch([_left_padded(prompt, length) for prompt in prompts]).to(engine.device)


def _left_padded(prompt: Sample, length: int) -> Sample:
    positions = np.arange(len(prompt.tokens) - length, len(prompt.tokens))
    tokens = np.pad(prompt.tokens, (length - len(prompt.tokens), 0))
    return replace(prompt, tokens=tokens, positions=positions.clip(min=0), segments=np.where(positions < 0, FILLER, 0))
