"""Decoding under pipeline and sequence parallelism."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isotron.data.batching.micro_batches import MicroBatch
from isotron.engine.step import Engine
from isotron.nn.attention.masks import bidirectional_mask
from isotron.nn.networks.encoder_decoder import EncoderDecoderNetwork
from isotron.parallel.patches import rebound

# megatron-core's and Transformer Engine's layers copy the config's setting into these.
_SEQUENCE_FLAGS = ("sequence_parallel", "reduce_scatter_embeddings")


@contextmanager
def whole_sequences(engine: Engine) -> Iterator[None]:
    """Switch sequence parallelism off, because one new token cannot be split. No weight depends on it."""
    with ExitStack() as stack:
        if engine.config.sequence_parallel:
            modules = list(engine.chunks.modules())
            configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}
            for owner in [*modules, *configs.values()]:
                flags = [flag for flag in _SEQUENCE_FLAGS if vars(owner).get(flag)]
                stack.enter_context(rebound(owner, **dict.fromkeys(flags, False)))
        yield


def as_one_network(engine: Engine) -> Any:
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
            logits = hidden.new_empty(*hidden.shape[:-1], chunk._architecture.vocab_size)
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
