"""What megatron-core leaves to fused CUDA kernels, written for the CPU, where a pass over memory is the cost.

The adapter binds these in place of megatron-core's functions of the same purpose. They compute the same.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from isotron.engine import mcore

# torch gives fp32 to MKL, which on AMD processors never uses AVX-512, and so has half of oneDNN's speed.
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_FROM = 2**22  # Multiplications, below which setting it up costs more than it saves.
_FEW_ROWS, _SHARED_FROM = 64, 2**17


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, of matrices."""
    if len(left) <= _FEW_ROWS and _is_plain(left) and right.is_contiguous() and right.numel() >= _SHARED_FROM:
        # As in decoding. MKL leaves most threads idle then, unless each gets a product of its own.
        parts = math.gcd(torch.get_num_threads(), len(right))
        return torch.bmm(left.expand(parts, -1, -1), right.view(parts, -1, left.shape[1]).mT).transpose(0, 1).flatten(1)
    if _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """In one pass, where the types allow."""
    if left.dtype == total.dtype and not _suits_onednn(left, right):
        total.addmm_(left, right.T)
    else:
        total.add_(product(left, right))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_cpu and not torch.is_grad_enabled()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return _PREFERS_ONEDNN and _is_plain(left) and len(left) > 1 and left.numel() * len(right) >= _ONEDNN_FROM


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
    # As a matrix: torch may take three dimensions for a batch, and copy the weight for each position.
    multiply = _Product.apply if torch.is_grad_enabled() else product
    output = multiply(input.flatten(0, -2), weight).view(*input.shape[:-1], len(weight))
    return output if bias is None else output + bias


class _Product(torch.autograd.Function):
    """The weight's gradient goes straight into DDP's buffer, if there is one."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.buffer = getattr(weight, "main_grad", None)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight), grad, weight_grad = ctx.saved_tensors, grads[0].contiguous(), None
        if ctx.needs_input_grad[1] and ctx.buffer is not None:
            add_product(ctx.buffer, grad.T, inputs.T)
        elif ctx.needs_input_grad[1]:
            weight_grad = product(grad.T, inputs.T)
        return product(grad, weight.T) if ctx.needs_input_grad[0] else None, weight_grad


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    return _Lookup.apply(tokens, weight) if hasattr(weight, "main_grad") else functional.embedding(tokens, weight)


class _Lookup(torch.autograd.Function):
    """Adds to the buffer's rows, where torch would make a gradient as large as the vocabulary for each micro-batch."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Any) -> Tensor:
        ctx.tokens, ctx.buffer = tokens, weight.main_grad
        return functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None]:
        ctx.buffer.index_add_(0, ctx.tokens.flatten(), grads[0].flatten(0, -2).float())
        return None, None


def rotate(heads: Tensor, angles: Tensor, *_: Any, **__: Any) -> Tensor:
    """RoPE, with the sines and cosines made once for all layers."""
    channels = angles.shape[-1]
    if "tables" not in vars(angles):
        sines = angles.sin()
        sines[..., : channels // 2].neg_()
        vars(angles)["tables"] = angles.cos().to(heads.dtype), sines.to(heads.dtype)
    cosines, sines = vars(angles)["tables"]
    if channels < heads.shape[-1]:
        return torch.cat([rotate(heads[..., :channels], angles), heads[..., channels:]], -1)
    return torch.addcmul(heads * cosines, heads.roll(channels // 2, -1), sines)


def swiglu(both: Tensor, bias: Tensor | None, *_: Any, **__: Any) -> Tensor:
    return (_SwiGLU.apply if torch.is_grad_enabled() else _gated)(both if bias is None else both + bias)


def _gated(both: Tensor) -> Tensor:
    gate, value = both.chunk(2, -1)
    return functional.silu(gate).mul_(value)


class _SwiGLU(torch.autograd.Function):
    """Keeps only its input, and writes the two halves of its gradient in place."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _gated(both)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (both,), grad = ctx.saved_tensors, grads[0]
        result = torch.empty_like(both)
        (gate, value), (of_gate, of_value) = both.chunk(2, -1), result.chunk(2, -1)
        torch.ops.aten.silu_backward.grad_input(grad * value, gate, grad_input=of_gate)
        torch.mul(functional.silu(gate), grad, out=of_value)
        return result


class RMSNorm(torch.nn.RMSNorm):
    """torch has no fused one for the CPU, and keeps several fp32 copies for its backward pass."""

    def forward(self, x: Tensor) -> Tensor:
        return _RMSNorm.apply(x, self.weight, self.eps) if x.is_cpu and torch.is_grad_enabled() else super().forward(x)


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
        normal, grad, gain = hidden.to(scale.dtype) * scale, grads[0].to(scale.dtype), gain.to(scale.dtype)
        both = grad * normal
        along = (both @ gain).div_(len(gain))[..., None]
        return (
            (grad * gain).addcmul_(normal, along, value=-1).mul_(scale).to(hidden.dtype),
            both.flatten(0, -2).sum(0),
            None,
        )


def dropout_add(output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, share: float) -> Tensor:
    output, bias = output_and_bias
    output = output if bias is None else output + bias
    return residual + dropout(output, share)


def dropout(values: Tensor, share: float) -> Tensor:
    """torch draws one number at a time on the CPU. Here a draw serves two values, with 32 bits for each."""
    if not share or values.device.type != "cpu":
        return functional.dropout(values, share) if share else values
    draws = torch.empty((values.numel() + 1) // 2, dtype=torch.int64).random_(-(2**63), None).view(torch.int32)
    is_kept = draws[: values.numel()].view(values.shape) >= round((share - 0.5) * 2**32)
    return torch.where(is_kept, values, 0) / (1 - share)


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, share: float, scale: float | None
) -> Tensor:
    """In plain products, for short sequences. The heads of a group are stacked, so that their keys are not copied."""
    rows, heads, queries, channels = query.shape
    groups = key.shape[1]
    scaled = query * (channels**-0.5 if scale is None else scale)
    scores = (scaled.reshape(rows, groups, -1, channels) @ key.mT).view(rows, heads, queries, -1)
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -torch.inf).to(scores.dtype) if mask.dtype == torch.bool else mask)
    odds = dropout(scores.softmax(-1), share)
    return (odds.view(rows, groups, -1, key.shape[2]) @ value).view(query.shape)


def norm(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs:
        return torch.norm(tensor, *args, **kwargs)
    # In one go, torch.norm is off by 1e-3 on an embedding's gradient, and by less on a shard of it, so clipping
    # would depend on the layout.
    flat = tensor.flatten()
    whole = len(flat) - len(flat) % 1024
    return torch.cat([flat[:whole].view(-1, 1024).norm(dim=1), flat[whole:]]).double().norm().float()
