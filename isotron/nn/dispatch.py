"""Sends each token to its experts, and adds up what they return.

megatron-core's dispatchers select tokens by a mask, which waits for the device, and keep tensors between calls.
This one sorts them. Every size is known in advance, except what other ranks send, and nothing outlives the call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from isotron.nn import kernels
from isotron.nn.cpu_kernels import Runs
from isotron.parallel import mcore

RunExperts = Callable[[Tensor, Tensor, Runs], Tensor]
"""A function that runs this rank's experts on rows that are sorted by expert, with a weight for each row."""


def through_experts(
    hidden: Tensor, choices: Tensor, weights: Tensor, run_experts: RunExperts, num_experts: int, group: ProcessGroup
) -> Tensor:
    """Return each token's weighted sum of its experts' outputs. `choices` and `weights` are `[tokens, top-k]`.

    The ranks of `group` each hold an equal range of the experts, and must call this together.
    """
    if group.size() > 1:
        run_experts = partial(_on_their_ranks, run_experts, group)
    return _sorted_by_expert(hidden, choices, weights, run_experts, num_experts)


def _sorted_by_expert(
    rows: Tensor, choices: Tensor, weights: Tensor, run: RunExperts, num_experts: int, counts: list[int] | None = None
) -> Tensor:
    """Call `run` on a copy of each row for each of its choices, and add up the results for each row."""
    experts, order = choices.flatten().int().sort(stable=True)
    every_expert = torch.arange(num_experts, dtype=experts.dtype, device=rows.device)
    runs = Runs(torch.searchsorted(experts, every_expert, right=True, out_int32=True), counts)
    sources = (order // choices.shape[1])[:, None]
    copies = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=rows.device)).view_as(choices)
    outputs = run(_SumOfRows.apply(rows, sources, copies), weights.flatten().index_select(0, order), runs)
    return _SumOfRows.apply(outputs, copies, sources)


def _on_their_ranks(run_experts: RunExperts, group: ProcessGroup, rows: Tensor, weights: Tensor, runs: Runs) -> Tensor:
    """Send each expert's rows to its rank, and fetch the outputs. It syncs the device once, for the sizes."""
    exchange = partial(mcore.tensor_parallel.all_to_all, group)
    to_send = runs.ends.diff(prepend=runs.ends.new_zeros(1))
    to_receive = exchange(to_send)
    by_rank_and_expert = torch.stack([to_send, to_receive]).cpu().view(2, group.size(), -1)
    sent, received = by_rank_and_expert.sum(2).tolist()
    counts = by_rank_and_expert[1].sum(0).tolist()
    rows, weights = exchange(rows, received, sent), exchange(weights, received, sent)
    if len(counts) == 1:
        outputs = run_experts(rows, weights, Runs(to_receive.sum(0, keepdim=True, dtype=torch.int32), counts))
    else:  # The rows arrive sorted by their rank first.
        experts = torch.arange(len(to_receive), device=rows.device) % len(counts)
        choices = experts.repeat_interleave(to_receive, output_size=len(rows))[:, None]
        outputs = _sorted_by_expert(rows, choices, weights, run_experts, len(counts), counts)
    return exchange(outputs, sent, received)


class _SumOfRows(torch.autograd.Function):
    """`kernels.sum_rows` with a gradient. `uses` lists where each row goes, so the gradient needs no atomics."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, uses: Tensor) -> Tensor:
        ctx.save_for_backward(uses)
        return kernels.sum_rows(rows, index)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return kernels.sum_rows(grads[0], *ctx.saved_tensors), None, None
