"""Runs a network one token at a time, with a cache in each token mixer, at any layout."""

from collections.abc import Callable, Iterator, Sequence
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
from isotron.nn.attention.masks import bidirectional_mask, causal_mask, decoding_mask
from isotron.nn.networks.encoder_decoder import EncoderDecoderNetwork
from isotron.nn.sublayer import Cache, TokenMixer
from isotron.parallel.patches import rebound

# megatron-core's and Transformer Engine's layers copy the config's setting into these.
_SEQUENCE_FLAGS = ("sequence_parallel", "reduce_scatter_embeddings")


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
    with engine.evaluating(), _whole_sequences(engine), ExitStack() as stack:
        yield _as_one_network(engine), [stack.enter_context(mixer.decoding()) for mixer in mixers]


def _batch_of(prompts: Sequence[Sample], engine: Engine) -> MicroBatch:
    length = max(len(prompt.tokens) for prompt in prompts)
    if engine.groups.pipeline.rank() > 0:  # Only the first stage looks at images.
        prompts = [replace(prompt, images=()) for prompt in prompts]
    return unweighted_batch([_left_padded(prompt, length) for prompt in prompts]).to(engine.device)


def _left_padded(prompt: Sample, length: int) -> Sample:
    positions = np.arange(len(prompt.tokens) - length, len(prompt.tokens))
    tokens = np.pad(prompt.tokens, (length - len(prompt.tokens), 0))
    return replace(prompt, tokens=tokens, positions=positions.clip(min=0), segments=np.where(positions < 0, FILLER, 0))


@contextmanager
def _whole_sequences(engine: Engine) -> Iterator[None]:
    """Switch sequence parallelism off, because one new token cannot be split. No weight depends on it."""
    with ExitStack() as stack:
        if engine.config.sequence_parallel:
            modules = list(engine.chunks.modules())
            configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}
            for owner in [*modules, *configs.values()]:
                flags = [flag for flag in _SEQUENCE_FLAGS if vars(owner).get(flag)]
                stack.enter_context(rebound(owner, **dict.fromkeys(flags, False)))
        yield


def _as_one_network(engine: Engine) -> Any:
    """Return an object with a network's `prefill`, `decode_step` and `word_logits`, which all stages call together."""
    if engine.groups.pipeline.size() == 1:
        return engine.chunks[0]
    has_encoder = isinstance(engine.chunks[0], EncoderDecoderNetwork)
    return _EncoderAndDecoderStages(engine) if has_encoder else _DecoderStages(engine)


class _Stages:
    """A pipeline that decodes. The last stage computes the logits and broadcasts them, so all pick the same token."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._chunks: list[Any] = list(engine.chunks)
        self._group = engine.groups.pipeline
        self.window_size = self._chunks[0].window_size

    def word_logits(self, hidden: Tensor) -> Tensor:
        last = self._group.size() - 1
        chunk = self._chunks[-1]
        if self._group.rank() == last:
            logits = chunk.word_logits(hidden).contiguous()
        else:
            logits = hidden.new_empty(*hidden.shape[:-1], chunk.vocab_size)
        dist.broadcast(logits, group=self._group, group_src=last)
        return logits

    def _send(self, hidden: Tensor) -> None:
        dist.send(hidden.contiguous(), group=self._group, group_dst=(self._group.rank() + 1) % self._group.size())

    def _receive(self, tokens: Tensor) -> Tensor:
        """Receive the hidden states `[length, rows, hidden]` of `tokens`, which are `[rows, length]`."""
        hidden = self._hidden_for(tokens.T)
        dist.recv(hidden, group=self._group, group_src=(self._group.rank() - 1) % self._group.size())
        return hidden

    def _hidden_for(self, tokens: Tensor) -> Tensor:
        size = self._chunks[0].config.hidden_size
        return torch.empty(*tokens.shape, size, dtype=self._engine.dtype, device=self._engine.device)


class _DecoderStages(_Stages):
    def prefill(self, batch: MicroBatch, mask: Tensor) -> tuple[Tensor, None]:
        return self._relay(lambda first: first.embed(batch), batch.rows.positions, mask), None

    def decode_step(self, tokens: Tensor, positions: Tensor, mask: Tensor, context: None) -> Tensor:
        return self._relay(lambda first: first.embedding(tokens, positions), positions, mask)

    def _relay(self, embed: Callable[[Any], Tensor], positions: Tensor, mask: Tensor) -> Tensor:
        """Pass the hidden states through the stages. With interleaving, they go round once for each chunk."""
        for chunk in self._chunks:
            chunk.decoder.set_input_tensor(None if chunk.pre_process else self._receive(positions))
            hidden = chunk._decode(embed(chunk) if chunk.pre_process else None, positions, mask)
            chunk.decoder.set_input_tensor(None)
            if not chunk.post_process:
                self._send(hidden)
        return hidden.transpose(0, 1)


class _EncoderAndDecoderStages(_Stages):
    def prefill(self, batch: MicroBatch, mask: Tensor) -> tuple[Tensor, Tensor]:
        assert batch.source is not None
        (chunk,) = self._chunks
        rows = batch.rows
        source_mask = bidirectional_mask(rows, batch.source)
        if chunk.add_encoder:
            self._send(chunk._encode(batch.source))
            return self._hidden_for(rows.tokens), source_mask
        encoded = self._receive(batch.source.tokens)
        return chunk._decode(rows.tokens, rows.positions, mask, encoded, source_mask), source_mask

    def decode_step(self, tokens: Tensor, positions: Tensor, mask: Tensor, context: Tensor) -> Tensor:
        (chunk,) = self._chunks
        return self._hidden_for(tokens) if chunk.add_encoder else chunk.decode_step(tokens, positions, mask, context)
