"""CPU versions of the operations that have fused CUDA kernels, written to make few passes over memory.

`kernels_on` puts some of them in place of megatron-core's functions. On a GPU, they are the reference that each fused
kernel is checked against, and the fallback if it fails.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from isotron.parallel import mcore

# torch gives fp32 to MKL, which on AMD processors never uses AVX-512, and so has half of oneDNN's speed.
# On Intel's, MKL is the faster one.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_PREFERS_ONEDNN = _HAS_ONEDNN and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
_ONEDNN_FROM = 2**22  # With fewer multiplications, setting oneDNN up costs more than it saves.
_FEW_ROWS = 64
_THREADED_FROM = 2**17
# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, None))


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.T` for two matrices."""
    if (
        len(left) <= _FEW_ROWS
        and _is_fp32_without_grad(left)
        and right.is_contiguous()
        and right.numel() >= _THREADED_FROM
    ):
        # With so few rows, as in decoding, MKL leaves most threads idle unless each gets a matmul of its own.
        parts = math.gcd(torch.get_num_threads(), len(right))
        return torch.bmm(left.expand(parts, -1, -1), right.view(parts, -1, left.shape[1]).mT).transpose(0, 1).flatten(1)
    if _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


def add_matmul(left: Tensor, right: Tensor, total: Tensor) -> Tensor:
    """Add `left @ right.T` to `total`, in one pass where the dtypes allow."""
    if left.dtype == total.dtype and not _suits_onednn(left, right):
        return total.addmm_(left, right.T)
    return total.add_(matmul(left, right))


def _is_fp32_without_grad(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_cpu and not torch.is_grad_enabled()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        _PREFERS_ONEDNN and _is_fp32_without_grad(left) and len(left) > 1 and left.numel() * len(right) >= _ONEDNN_FROM
    )


def linear(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None,
    allreduce_dgrad: bool,
    sequence_parallel: bool,
    tp_group: Any,
    **_: Any,
) -> Tensor:
    if sequence_parallel:
        input = mcore.tensor_parallel.gather_from_sequence_parallel_region(input, group=tp_group)
    elif allreduce_dgrad and tp_group.size() > 1:
        input = mcore.tensor_parallel.copy_to_tensor_model_parallel_region(input, tp_group)
    # Flattened, because torch may treat three dimensions as a batch, and copy the weight for each position.
    multiply = _Matmul.apply if torch.is_grad_enabled() else matmul
    output = multiply(input.flatten(0, -2), weight).view(*input.shape[:-1], len(weight))
    return output if bias is None else output + bias


class _Matmul(torch.autograd.Function):
    """A matmul that adds the weight's gradient straight to DDP's buffer, if there is one."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.buffer = getattr(weight, "main_grad", None)
        return matmul(inputs, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        grad = grads[0].contiguous()
        weight_grad = None
        if ctx.needs_input_grad[1] and ctx.buffer is not None:
            add_matmul(grad.T, inputs.T, ctx.buffer)
        elif ctx.needs_input_grad[1]:
            weight_grad = matmul(grad.T, inputs.T)
        return matmul(grad, weight.T) if ctx.needs_input_grad[0] else None, weight_grad


class Runs:
    """The end of each expert's run of rows, among rows that are sorted by expert."""

    def __init__(self, ends: Tensor, counts: list[int] | None = None) -> None:
        self.ends = ends
        self._counts = counts

    def counts(self) -> list[int]:
        """Return the runs' lengths. Unless they were given, the first call waits for the device."""
        if self._counts is None:
            self._counts = [stop - start for start, stop in pairwise([0, *self.ends.tolist()])]
        return self._counts


def sum_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Sum the rows that each line of `index` names."""
    if index.shape[1] == 1:
        return rows.index_select(0, index[:, 0])
    return functional.embedding_bag(index, rows.detach().contiguous(), mode="sum")


def grouped_matmul(inputs: Tensor, weights: Tensor, runs: Runs) -> Tensor:
    """Multiply each expert's run of `inputs` by its matrix, transposed."""
    return _GroupedMatmul.apply(inputs, weights, runs.counts())


class _GroupedMatmul(torch.autograd.Function):
    """`_Matmul` for one expert after another. An expert without tokens costs nothing."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(inputs if weights.requires_grad else None, weights)
        ctx.buffer = getattr(weights, "main_grad", None)
        ctx.counts = counts
        return _matmul_per_expert(inputs, weights, counts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weights = ctx.saved_tensors
        grad = grads[0].contiguous()
        total = None
        if ctx.needs_input_grad[1]:
            total = torch.zeros_like(weights) if ctx.buffer is None else ctx.buffer
            for own_grad, own_inputs, own_total in zip(
                grad.split(ctx.counts), inputs.split(ctx.counts), total, strict=True
            ):
                if len(own_grad):
                    add_matmul(_padded_run(own_grad).T, _padded_run(own_inputs).T, own_total)
        inputs_grad = _matmul_per_expert(grad, weights.mT, ctx.counts) if ctx.needs_input_grad[0] else None
        return inputs_grad, total if ctx.buffer is None else None, None


def _matmul_per_expert(inputs: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    runs = zip(inputs.split(counts), weights, strict=True)
    outputs = [matmul(_padded_run(run), weight)[: len(run)] for run, weight in runs if len(run)]
    return torch.cat(outputs) if outputs else inputs.new_empty(0, weights.shape[1])


def _padded_run(run: Tensor) -> Tensor:
    """Pad with rows of zeros, so that there are only four lengths between two powers of 2.

    oneDNN compiles code for each new shape, which takes longer than an expert's matmul.
    """
    extra = -len(run) % 2 ** max(len(run).bit_length() - 3, 0)
    is_compiled = run.is_cpu and (_PREFERS_ONEDNN if run.dtype == torch.float32 else _HAS_ONEDNN)
    return functional.pad(run, (0, 0, 0, extra)) if extra and is_compiled else run


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    return _Lookup.apply(tokens, weight) if hasattr(weight, "main_grad") else functional.embedding(tokens, weight)


class _Lookup(torch.autograd.Function):
    """An embedding that adds gradients to DDP's buffer. torch would allocate a whole matrix for each micro-batch."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Any) -> Tensor:
        ctx.tokens = tokens
        ctx.buffer = weight.main_grad
        return functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None]:
        ctx.buffer.index_add_(0, ctx.tokens.flatten(), grads[0].flatten(0, -2).float())
        return None, None


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Apply RoPE to `[length, rows, heads, channels]`, with angles `[length, rows, 1, rotary channels]`."""
    channels = angles.shape[-1]
    if channels < heads.shape[-1]:
        return torch.cat([rotate(heads[..., :channels], angles), heads[..., channels:]], -1)
    tables = rotary_tables(angles, heads.dtype)
    return Rotation.apply(_rotated, heads, *tables) if torch.is_grad_enabled() else _rotated(heads, *tables, 1)


def _rotated(heads: Tensor, cosines: Tensor, sines: Tensor, direction: int) -> Tensor:
    half = heads.shape[-1] // 2
    rotated = heads * cosines
    rotated[..., :half].addcmul_(heads[..., half:], sines[..., :half], value=direction)
    rotated[..., half:].addcmul_(heads[..., :half], sines[..., half:], value=direction)
    return rotated


class Rotation(torch.autograd.Function):
    """RoPE by the kernel `rotated`, whose backward pass rotates the gradient back by the same angles."""

    @staticmethod
    def forward(ctx: Any, rotated: Callable[..., Tensor], heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        ctx.rotate_back = lambda grad: rotated(grad, cosines, sines, -1)
        return rotated(heads, cosines, sines, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, None, None]:
        return None, ctx.rotate_back(grads[0]), None, None


def rotary_tables(angles: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the cosines, and the sines with their first half negated. They are cached on `angles` for all layers."""
    tables = vars(angles).setdefault("tables", {})
    if dtype not in tables:
        sines = angles.sin()
        sines[..., : angles.shape[-1] // 2].neg_()
        tables[dtype] = angles.cos().to(dtype).contiguous(), sines.to(dtype).contiguous()
    return tables[dtype]


def swiglu(both: Tensor) -> Tensor:
    """Gate the second half of the channels with the SiLU of the first."""
    return _SwiGLU.apply(both) if torch.is_grad_enabled() else _gated(both)


def _gated(both: Tensor) -> Tensor:
    gate, value = both.chunk(2, -1)
    return functional.silu(gate).mul_(value)


class _SwiGLU(torch.autograd.Function):
    """SwiGLU that saves only its input, and writes the two halves of its gradient in place."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _gated(both)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        grad = grads[0]
        result = torch.empty_like(both)
        gate, value = both.chunk(2, -1)
        gate_grad, value_grad = result.chunk(2, -1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(grad, value, out=gate_grad), gate, grad_input=gate_grad)
        torch.ops.aten.silu.out(gate, out=value_grad).mul_(grad)
        return result


def rms_norm(hidden: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm. torch's is not fused on the CPU, and saves several fp32 copies for its backward pass."""
    if hidden.is_cpu and not torch.is_grad_enabled():
        return functional.rms_norm(hidden, gain.shape, gain, eps)
    return _RMSNorm.apply(hidden, gain, eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, gain: Tensor, eps: float) -> Tensor:
        wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(gain)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, gain, scale)
        return (wide * scale).mul_(gain).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, gain, scale = ctx.saved_tensors
        normal = hidden.to(scale.dtype) * scale
        grad = grads[0].to(scale.dtype)
        gain = gain.to(scale.dtype)
        both = grad * normal
        along = (both @ gain).div_(len(gain))[..., None]
        return (
            (grad * gain).addcmul_(normal, along, value=-1).mul_(scale).to(hidden.dtype),
            both.flatten(0, -2).sum(0),
            None,
        )


def tile_statistics(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each position's label logit or 0, its highest logit, and its sum of exp(logit - highest).

    `labels` count from the tile's first column, and may be outside the tile. `logits` may be overwritten.
    """
    logits = logits.float()
    columns, is_here = _label_columns(labels, logits.shape[1])
    of_label = torch.where(is_here, logits.gather(1, columns), 0)
    highest = logits.amax(1, keepdim=True)
    return torch.cat([of_label, highest, logits.sub_(highest).exp_().sum(1, keepdim=True)], dim=1)


def tile_gradient(logits: Tensor, labels: Tensor, statistics: Tensor, loss_grad: Tensor) -> Tensor:
    """Compute (softmax - one_hot) * loss_grad from the whole vocabulary's `statistics`. It may overwrite `logits`."""
    highest = statistics[:, 1:2]
    mass = statistics[:, 2:]
    loss_grad = loss_grad[:, None]
    columns, is_here = _label_columns(labels, logits.shape[1])
    grad = logits.float().sub_(highest).exp_().mul_(loss_grad / mass)
    return grad.scatter_add_(1, columns, torch.where(is_here, -loss_grad, 0)).to(logits.dtype)


def _label_columns(labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    is_here = (labels >= 0) & (labels < width)
    return torch.where(is_here, labels, 0)[:, None], is_here[:, None]


def dropout(values: Tensor, places: Tensor, seed: int, first_channel: int, prob: float) -> Tensor:
    """Apply dropout. Each entry of `places` seeds one vector's SplitMix64 stream. A 64-bit draw covers 4 channels."""
    channels = values.shape[-1]
    first_draw, skipped = divmod(first_channel, 4)
    counters = torch.arange(first_draw, (first_channel + channels + 3) // 4, device=values.device)
    streams = _mixed(places * _GOLDEN_GAMMA + seed).contiguous()
    draws = _mixed(streams[..., None] + counters * _GOLDEN_GAMMA).view(torch.int16)[..., skipped : skipped + channels]
    threshold, scale = dropout_levels(prob)
    # In floating point, because torch's CPU kernels for booleans are several times slower.
    factors = draws.to(torch.promote_types(values.dtype, torch.float32)).ge_(threshold - 2**15).mul_(scale)
    return factors.mul_(values).to(values.dtype)


def dropout_levels(prob: float) -> tuple[int, float]:
    """Return how many of a channel's 2**16 outcomes drop it, and the factor that preserves its mean."""
    threshold = min(max(round(prob * 2**16), 1), 2**16 - 1)
    return threshold, 2**16 / (2**16 - threshold)


def _mixed(state: Tensor) -> Tensor:
    """Apply SplitMix64's output function in place. torch's shifts are signed, so their sign bits are cleared."""
    shifted = torch.empty_like(state)
    for shift, factor in _MIXING_ROUNDS:
        torch.bitwise_right_shift(state, shift, out=shifted)
        state.bitwise_xor_(shifted.bitwise_and_(2 ** (64 - shift) - 1))
        if factor:
            state.mul_(factor)
    return state


def soft_capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else (scores / cap).tanh() * cap


def attention_probs(
    query: Tensor,
    key: Tensor,
    added: Tensor | None,
    scale: float | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute attention weights for `[rows, heads, length, channels]`. A group's heads share its keys, uncopied."""
    rows, heads, queries, channels = query.shape
    scaled = query * (channels**-0.5 if scale is None else scale)
    scores = (scaled.reshape(rows, key.shape[1], -1, channels) @ key.mT).view(rows, heads, queries, -1)
    scores = soft_capped(scores, cap)
    if added is not None:
        scores = scores + added.to(scores.dtype)
    if sinks is None:
        return scores.softmax(-1)
    sinks = sinks.to(scores.dtype)[:, None, None].expand(rows, heads, queries, 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1].contiguous()


def attended_values(probs: Tensor, value: Tensor) -> Tensor:
    rows, heads, queries, keys = probs.shape
    return (probs.view(rows, value.shape[1], -1, keys) @ value).view(rows, heads, queries, -1)


def norm(tensor: Tensor) -> Tensor:
    # One call of torch.norm is off by 1e-3 on an embedding's gradient, and by less on a shard of it, so clipping
    # would depend on the layout.
    flat = tensor.flatten()
    whole = len(flat) - len(flat) % 1024
    return torch.cat([flat[:whole].view(-1, 1024).norm(dim=1), flat[whole:]]).double().norm().float()
