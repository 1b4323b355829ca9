"""Small random inputs in a model's own widths, and the comparison of two functions on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from isotron.configs.architecture import Stack
from isotron.configs.model import ModelConfig
from isotron.nn.attention.blocks import Blocks
from isotron.nn.kernels import Kernel
from isotron.nn.layers import Backend, Stage
from isotron.parallel.groups import Groups

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""The allowed relative L2 distance from the plain code in fp32. In half precision, four units in the last place."""
DROPOUT_PROB = 0.5
SOFTMAX_SCALE = 0.1
LONG = 300
"""A length that spans several tiles of any attention kernel. Flash attention's have up to 128 queries and 256 keys."""
_WINDOW = 70


class MismatchError(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    stack: Stack
    is_causal: bool
    vocab_size: int
    config: ModelConfig
    groups: Groups
    device: torch.device
    dtype: torch.dtype
    generator: torch.Generator = field(default_factory=torch.Generator)

    @property
    def stage(self) -> Stage:
        return Stage(self.config, self.groups, self.dtype, Backend())

    @property
    def windows(self) -> list[int | None]:
        """A window for each kind of layer. The model's own window would be too wide to hide anything here."""
        return list(dict.fromkeys(_WINDOW if layer.window_size else None for layer in self.stack.layers))

    @property
    def has_bias(self) -> bool:
        return self.stack.has_relative_bias

    @property
    def has_cap(self) -> bool:
        return bool(getattr(self.stack, "attn_logit_softcapping", None))

    @property
    def has_exact_dropout(self) -> bool:
        return self.config.attention_dropout > 0 and self.config.exact_attention_dropout

    @property
    def has_kernel_dropout(self) -> bool:
        return self.config.attention_dropout > 0 and not self.config.exact_attention_dropout

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def heads(self, rows: int, queries: int, keys: int, is_split: bool = True) -> list[Tensor]:
        """Draw a query, a key and a value. With `is_split`, they have the heads of one tensor rank."""
        stack = self.stack
        ranks = self.config.tensor_model_parallel_size if is_split else 1
        query = self.random(rows, queries, stack.num_attention_heads // ranks, stack.kv_channels)
        return [query, *(self.random(rows, keys, stack.num_query_groups // ranks, stack.kv_channels) for _ in range(2))]

    def blocks(self, table: list[list[int]], row_length: int, window: int | None) -> Blocks:
        return Blocks.of(torch.tensor(table), row_length, self.is_causal, window, self.device)

    def compare_kernel(self, kernel: Kernel, inputs: Sequence[Tensor], *rest: Any, backward: bool = True) -> None:
        """Compare a kernel with its plain code. `rest` are the arguments that have no gradient."""
        fused, plain = (with_last_arguments(function, *rest) for function in (kernel.fused, kernel.plain))
        self.compare(fused, plain, inputs, backward=backward)

    def compare(
        self,
        fused: Callable[..., Tensor],
        plain: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        *,
        backward: bool = True,
        tolerance: float | None = None,
    ) -> None:
        tolerance = tolerance or TOLERANCES[self.dtype]
        wide = [each.detach().to(torch.float32, copy=True).requires_grad_(backward) for each in inputs]
        output = fused(*(each.requires_grad_(backward) for each in inputs))
        expected = plain(*wide)
        require_close("output", output, expected, tolerance)
        if backward:
            output_grad = self.random(*output.shape)
            grads = torch.autograd.grad(output, inputs, output_grad)
            expected_grads = torch.autograd.grad(expected, wide, output_grad.float())
            for grad, expected_grad in zip(grads, expected_grads, strict=True):
                require_close("gradient", grad, expected_grad, tolerance)

    def check_dropout(self, attend: Callable[..., Tensor], heads: Sequence[Tensor]) -> None:
        """Check what must hold for any dropout mask, because the plain code cannot reproduce a kernel's own."""
        query, key, value = (each.requires_grad_() for each in heads)
        torch.cuda.manual_seed(0)
        # With values of 1, the output is the attention weight that dropout left to each query.
        kept = attend(query, key, torch.ones_like(value)).detach().float()
        mean = float(kept.mean())
        spread = float(kept.std())
        if not (abs(mean - 1) < 0.3 and spread > 0.1):
            raise MismatchError(f"Its dropout leaves a query {mean:.2f} of its weight, give or take {spread:.2f}.")
        # The output is linear in the values. So these two sums agree only if both passes use the same mask.
        output = attend(query, key, value)
        grads = torch.autograd.grad(output, heads, output.detach())
        through_values = (grads[2].float() * value.float()).sum()
        require_close("gradient with dropout", through_values, output.float().square().sum(), TOLERANCES[self.dtype])
        if not all(grad.isfinite().all() for grad in grads):
            raise MismatchError("Its gradient with dropout is not finite.")


def with_last_arguments(function: Callable[..., Tensor], *last_arguments: Any) -> Callable[..., Tensor]:
    return lambda *inputs: function(*inputs, *last_arguments)


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((actual.detach().float() - expected.detach()).norm() / expected.detach().norm())
    if not error <= tolerance:
        raise MismatchError(f"Its {what} is off by {error:.1e}, where {tolerance:.0e} is allowed.")
