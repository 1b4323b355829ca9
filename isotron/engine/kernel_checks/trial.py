"""Tiny random inputs in a model's own widths, and the comparison of two functions on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from isotron.configs.architecture import Stack
from isotron.configs.model import ModelConfig
from isotron.engine.compat.backend import Backend
from isotron.engine.nn.attention.masks import Blocks
from isotron.engine.nn.layers import Stage
from isotron.engine.parallel.groups import Groups

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""For the relative L2 distance from the plain code in fp32. In half precision, that is four units in the last place."""
DROPOUT_PROB = 0.5
SOFTMAX_SCALE = 0.1
_WINDOW = 5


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
    def window(self) -> int | None:
        """The model's own would be too wide to hide anything here."""
        return _WINDOW if getattr(self.stack, "window_size", None) else None

    @property
    def has_kernel_dropout(self) -> bool:
        return self.config.attention_dropout > 0 and not self.config.exact_attention_dropout

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def heads(self, rows: int, queries: int, keys: int) -> list[Tensor]:
        """A query, a key and a value."""
        stack = self.stack
        query = self.random(rows, queries, stack.num_attention_heads, stack.kv_channels)
        return [query, *self.random(2, rows, keys, stack.num_query_groups, stack.kv_channels).unbind()]

    def blocks(self, table: list[list[int]], row_length: int) -> Blocks:
        return Blocks.of(torch.tensor(table), row_length, self.is_causal, self.window, self.device)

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
        """The plain code cannot draw a kernel's mask, so this checks what must hold for any mask."""
        query, key, value = (each.requires_grad_() for each in heads)
        torch.cuda.manual_seed(0)
        # With values of 1, the output is the attention weight that dropout left to each query.
        kept = attend(query, key, torch.ones_like(value)).detach().float()
        mean = float(kept.mean())
        spread = float(kept.std())
        if not (abs(mean - 1) < 0.3 and spread > 0.1):
            raise MismatchError(f"Its dropout leaves a query {mean:.2f} of its weight, give or take {spread:.2f}.")
        # The output is linear in the values. So these two sums agree only if both passes drop the same.
        output = attend(query, key, value)
        grads = torch.autograd.grad(output, heads, output.detach())
        through_values = (grads[2].float() * value.float()).sum()
        require_close("gradient with dropout", through_values, output.float().square().sum(), TOLERANCES[self.dtype])
        if not all(grad.isfinite().all() for grad in grads):
            raise MismatchError("Its gradient with dropout is not finite.")


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((actual.detach().float() - expected.detach()).norm() / expected.detach().norm())
    if not error <= tolerance:
        raise MismatchError(f"Its {what} is off by {error:.1e}, where {tolerance:.0e} is allowed.")
