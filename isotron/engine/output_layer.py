"""The output layer and cross-entropy, at supervised positions only and a tile at a time.

Logits are the largest tensor of a training step. Here only one tile of them ever exists, and the backward
pass computes it again. The vocabulary may be split over tensor ranks, and its padding takes no probability.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from isotron.data.micro_batches import Targets
from isotron.engine import mcore
from isotron.engine.cpu_kernels import add_product, product
from isotron.engine.groups import all_gather

TILES = {"cpu": (512, 4096), "cuda": (4096, 16384)}
"""The positions and the vocabulary rows of a tile. On the CPU it should stay in the cache."""


@dataclass(frozen=True)
class Scores:
    """For each supervised position of one term: its label's fp32 log-probability, and whether none was higher."""

    values: Tensor
    correct: Tensor


def full_logits(
    hidden: Tensor, weight: Tensor, vocab_size: int, group: ProcessGroup, bias: Tensor | None = None
) -> Tensor:
    logits = product(_shared_by(group, hidden).flatten(0, -2), weight).unflatten(0, hidden.shape[:-1])
    logits = logits if bias is None else logits + bias
    return mcore.tensor_parallel.gather_from_tensor_model_parallel_region(logits, group)[..., :vocab_size]


def score(
    hidden: Tensor, targets: Targets, weight: Tensor, vocab_size: int, group: ProcessGroup, bias: Tensor | None = None
) -> Scores:
    """`hidden` is `[targets, hidden]`, and `weight` is this rank's rows of the padded vocabulary."""
    hidden = _shared_by(group, hidden)
    losses, correct = _ChunkedCrossEntropy.apply(hidden, weight, bias, targets.labels, vocab_size, group)
    return Scores(-losses, correct)


def at_targets(hidden: Tensor, targets: Targets) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, targets.index)


def _shared_by(group: ProcessGroup, hidden: Tensor) -> Tensor:
    """Sums the ranks' gradients. Put it right before the product: 0.16 skips a gradient that is not contiguous."""
    return mcore.tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        vocab_size: int,
        group: ProcessGroup,
    ) -> tuple[Tensor, Tensor]:
        first_row = group.rank() * len(weight)
        ctx.real_rows = min(max(vocab_size - first_row, 0), len(weight))
        labels = labels - first_row
        # For each position: its label's logit, the highest logit, and the sum of exp(logit - highest).
        statistics = hidden.new_zeros(3, len(hidden), dtype=torch.float32)
        statistics[1] = torch.finfo(torch.float32).min  # Not -inf, which would make NaN on a rank of padding alone.
        for positions, rows in _tiles(hidden, ctx.real_rows):
            logits, (of_label, highest, mass) = _logits(hidden[positions], weight, bias, rows), statistics[:, positions]
            columns, is_here = _columns(labels[positions], rows)
            of_label += torch.where(is_here, logits.gather(1, columns), 0)[:, 0]
            higher = torch.maximum(highest, logits.amax(1))
            mass.mul_((highest - higher).exp_()).add_(logits.sub_(higher[:, None]).exp_().sum(1))
            highest.copy_(higher)
        of_label, highest, mass = torch.stack(all_gather(statistics, group), dim=1)
        of_label, overall_highest = of_label.sum(0), highest.amax(0)
        log_mass = (mass * (highest - overall_highest).exp()).sum(0).log()

        ctx.save_for_backward(hidden, weight, bias, labels, overall_highest, log_mass)
        ctx.buffer = getattr(weight, "main_grad", None)
        correct = of_label >= overall_highest
        ctx.mark_non_differentiable(correct)
        return log_mass + (overall_highest - of_label), correct

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, highest, log_mass = ctx.saved_tensors
        loss_grad, buffer = output_grads[0][:, None], ctx.buffer
        hidden_grad, odds_scale = torch.zeros_like(hidden, dtype=torch.float32), loss_grad / log_mass.exp()[:, None]
        if buffer is None and ctx.needs_input_grad[1]:  # Otherwise tiles go straight into DDP's buffer.
            buffer = torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for positions, rows in _tiles(hidden, ctx.real_rows):
            # The logits' gradient is (softmax - one_hot) * loss_grad.
            grad = _logits(hidden[positions], weight, bias, rows).sub_(highest[positions, None]).exp_()
            columns, is_here = _columns(labels[positions], rows)
            grad.mul_(odds_scale[positions]).scatter_add_(1, columns, torch.where(is_here, -loss_grad[positions], 0))
            if bias_grad is not None:
                bias_grad[rows] += grad.sum(0)
            grad = grad.to(hidden.dtype)
            add_product(hidden_grad[positions], grad, weight[rows].T)
            if buffer is not None:
                add_product(buffer[rows], grad.T, hidden[positions].T)
        return hidden_grad.to(hidden.dtype), buffer if ctx.buffer is None else None, bias_grad, None, None, None


def _tiles(hidden: Tensor, real_rows: int) -> list[tuple[slice, slice]]:
    height, width = TILES.get(hidden.device.type, TILES["cuda"])
    return [
        (slice(position, position + height), slice(row, min(row + width, real_rows)))
        for row in range(0, real_rows, width)
        for position in range(0, len(hidden), height)
    ]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
    logits = product(hidden, weight[rows]).float()
    return logits if bias is None else logits.add_(bias[rows])


def _columns(labels: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """Each label's column in the tile, and whether it has one."""
    is_here = (labels >= rows.start) & (labels < rows.stop)
    return torch.where(is_here, labels - rows.start, 0)[:, None], is_here[:, None]
