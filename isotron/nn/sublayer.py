"""The interface of a sublayer: a token mixer, such as attention, or the MLP that follows it.

A kind of sublayer is one class, which states everything that the rest of Isotron needs to know about it:

- its weights' sharding and initial values, as it creates them (`new_weight`);
- its decoding cache (`TokenMixer.decoding`);
- its memory and arithmetic (`footprint` and `flops`), from which jobs are planned and throughput is reported.

To add a token mixer, subclass `TokenMixer` and register it in `blocks.TOKEN_MIXERS`.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from isotron.configs.architecture import LayerSettings, Stack
from isotron.configs.model import Settings

FP32 = 4
"""The bytes of an fp32 number."""

BlockCounts = Counter[tuple[int, int]]
"""The number of attention blocks of each size, keyed by their queries and keys. Keys include a shared prefix."""


@dataclass(frozen=True)
class Lengths:
    """The sequences that a stack runs on, with their padding, and before tensor or context ranks split them."""

    blocks: BlockCounts
    cross_blocks: BlockCounts = field(default_factory=Counter)
    """Cross-attention's blocks, whose keys are the source. Only an encoder-decoder's decoder has any."""
    is_packed: bool = True
    is_causal: bool = True

    @cached_property
    def tokens(self) -> int:
        return sum(queries * count for (queries, _), count in self.blocks.items())

    @cached_property
    def source_tokens(self) -> int:
        return sum(keys * count for (_, keys), count in self.cross_blocks.items())


class Flops(NamedTuple):
    """The FLOPs of a forward pass, with two for each multiply-add."""

    matmul: float
    """FLOPs of matmuls with weights."""
    mixing: float = 0
    """FLOPs between activations, such as attention's scores. Freezing the weights saves none of their gradients."""


@dataclass(frozen=True)
class Footprint:
    """The activation memory of some part of a network on one rank, in bytes."""

    saved: float = 0
    """Bytes saved for the backward pass."""
    working: float = 0
    """Further bytes that are needed only while this part's own backward pass runs."""

    @staticmethod
    def in_sequence(parts: Iterable["Footprint"]) -> "Footprint":
        """Combine parts that run one after another, and so reuse the same working space."""
        parts = list(parts)
        return Footprint(sum(part.saved for part in parts), max((part.working for part in parts), default=0))

    def times(self, count: float) -> "Footprint":
        return Footprint(count * self.saved, self.working)


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Everything that a layer's memory depends on, for one micro-batch on one rank."""

    stack: Stack
    layer: LayerSettings
    settings: Settings
    lengths: Lengths
    itemsize: int
    """The bytes of a number in the run's precision."""
    on_cpu: bool
    is_frozen: bool

    def tensor(self, channels: float) -> float:
        """Return the bytes of a tensor with `channels` numbers for each of this context rank's tokens."""
        return self.lengths.tokens / self.settings.context_parallel_size * channels * self.itemsize

    def sharded(self, channels: float) -> float:
        """Return the bytes of such a tensor when the tensor ranks split its channels."""
        return self.tensor(channels / self.settings.tensor_model_parallel_size)

    @property
    def hidden(self) -> float:
        """The bytes of the hidden states between two sublayers."""
        return (self.sharded if self.settings.sequence_parallel else self.tensor)(self.stack.hidden_size)

    @property
    def norm_copies(self) -> int:
        """The number of tensors that a norm saves. A zero-centred one needs a second for its weight's gradient."""
        return 2 if getattr(self.stack, "layernorm_zero_centered_gamma", False) and not self.is_frozen else 1

    def linear(self, name: str, input_bytes: float) -> float:
        """Return the bytes that a linear layer saves. A frozen one saves nothing, unless it has an adapter."""
        lora = self.settings.peft.lora
        if lora is not None and name in lora.module_names:
            return input_bytes + self.tensor(lora.adapter_dim)
        return 0 if self.is_frozen else input_bytes

    def first_linear(self, name: str) -> float:
        """Return the bytes that the column-parallel layer which reads the hidden states saves."""
        is_gathered = self.on_cpu and not self.is_frozen  # On a GPU, the backward pass gathers the sequence again.
        return self.linear(name, self.tensor(self.stack.hidden_size) if is_gathered else self.hidden)


class Sublayer(nn.Module):
    """One residual branch of a layer. The layer supplies the norms, the dropout and the residual connection.

    It is built with the keywords `config` (megatron-core's), `stack`, `layer` and `stage`, and must accept others,
    which vary with megatron-core's version. It maps `[length, rows, hidden]` to a pair: an output of that shape, and a
    bias still to be added or None.
    """

    can_skip_positions: ClassVar[bool] = False
    """True if `LastLayer` may run it at the supervised positions alone."""
    supports_context_parallelism: ClassVar[bool] = True

    @classmethod
    def footprint(cls, sizes: Sizes) -> Footprint:
        """Estimate its activation memory, apart from the norms around it."""
        raise NotImplementedError

    @classmethod
    def flops(cls, stack: Stack, layer: LayerSettings, lengths: Lengths) -> Flops:
        """Count the FLOPs of its forward pass, over all ranks."""
        raise NotImplementedError


class Cache(Protocol):
    """The state that a token mixer carries from one decoded token to the next."""

    def keep(self, rows: Tensor) -> None:
        """Discard the state of all rows but these."""


class TokenMixer(Sublayer):
    """The sublayer through which a token sees other tokens.

    Its `forward` also gets `attention_mask`, the table of blocks in `attention/masks.py`, and the tokens' positions as
    `rotary_pos_emb`. A token may depend only on its block's keys: a row can hold several packed samples, and a prefix
    that several of them share. `Blocks.each` gathers each block's tokens.
    """

    supports_context_parallelism: ClassVar[bool] = False

    def decoding(self) -> AbstractContextManager[Cache]:
        """Start an empty cache, and use it until the context ends.

        The first call of `forward` then has the prompts, after a block of padding where they are short. Each later
        call has one new token in each row.
        """
        raise NotImplementedError
