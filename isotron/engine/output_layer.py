"""The output layer and cross-entropy, at supervised positions only and a chunk at a time.

Logits are the largest tensor of a training step. Here only one chunk of them ever exists, and the backward
pass computes it again. The vocabulary may be split over tensor ranks, and its padding takes no probability.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import linear

from isotron.data.micro_batches import Targets
from isotron.engine import mcore
from isotron.engine.groups import all_gather

LOGITS_PER_CHUNK = 2**24


@dataclass(frozen=True)
class Scores:
    """For each supervised position of one term: its label's fp32 log-probability, and whether none was higher."""

    values: Tensor
    correct: Tensor


def full_logits(
    hidden: Tensor, weight: Tensor, vocab_size: int, group: ProcessGroup, bias: Tensor | None = None
) -> Tensor:
    logits = linear(_shared_by(group, hidden), weight, bias)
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
        ctx.real_rows = max(vocab_size - first_row, 0)
        is_here = (labels >= first_row) & (labels < first_row + len(weight))
        columns = torch.where(is_here, labels - first_row, 0)[:, None]

        statistics = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        for chunk in _chunks(hidden, weight):
            logits = _logits(hidden[chunk], weight, bias, ctx.real_rows)
            statistics[0, chunk] = torch.where(is_here[chunk], logits.gather(1, columns[chunk])[:, 0], 0)
            statistics[1, chunk] = highest = logits.amax(1)
            statistics[2, chunk] = logits.sub_(highest[:, None]).exp_().sum(1)
        of_label, highest, mass = torch.stack(all_gather(statistics, group), dim=1)
        of_label, overall_highest = of_label.sum(0), highest.amax(0)
        log_mass = (mass * (highest - overall_highest).exp()).sum(0).log()

        ctx.save_for_backward(hidden, weight, bias, columns, is_here, overall_highest, log_mass)
        correct = of_label >= overall_highest
        ctx.mark_non_differentiable(correct)
        return log_mass + (overall_highest - of_label), correct

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, columns, is_here, highest, log_mass = ctx.saved_tensors
        loss_grad = output_grads[0]
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk in _chunks(hidden, weight):
            # The logits' gradient is (softmax - one_hot) * loss_grad.
            grad = _logits(hidden[chunk], weight, bias, ctx.real_rows).sub_(highest[chunk, None]).exp_()
            grad.mul_((loss_grad[chunk] / log_mass[chunk].exp())[:, None])
            grad.scatter_add_(1, columns[chunk], torch.where(is_here[chunk], -loss_grad[chunk], 0)[:, None])
            if bias_grad is not None:
                bias_grad += grad.sum(0)
            grad = grad.to(hidden.dtype)
            hidden_grad[chunk] = grad @ weight
            if weight_grad is not None and grad.dtype == weight_grad.dtype:
                weight_grad.addmm_(grad.T, hidden[chunk])
            elif weight_grad is not None:
                weight_grad.add_(grad.T @ hidden[chunk])
        return hidden_grad, weight_grad, bias_grad, None, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(LOGITS_PER_CHUNK // len(weight), 1)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, real_rows: int) -> Tensor:
    logits = linear(hidden, weight, bias).float()
    # Not -inf, which would make NaN on a rank that holds nothing but padding.
    logits[:, real_rows:] = torch.finfo(torch.float32).min
    return logits
