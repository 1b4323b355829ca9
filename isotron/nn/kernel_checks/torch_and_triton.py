"""A check for each of `kernels`, apart from those of attention."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.nn import kernels
from isotron.nn.cpu_kernels import Runs
from isotron.nn.kernel_checks.trial import DROPOUT_PROB, LONG, Trial
from isotron.nn.output_layer import vocabulary_runs


def _rms_norm(trial: Trial) -> None:
    size = trial.stack.hidden_size
    trial.compare_kernel(
        kernels.rms_norm, [trial.random(5, 2, size), trial.random(size)], trial.stack.layernorm_epsilon
    )


def _rotate(trial: Trial) -> None:
    stack = trial.stack
    assert isinstance(stack, GPTArchitecture)
    angles = trial.random(5, 2, 1, stack.turned_channels // 2).float()
    for count in (stack.num_attention_heads, stack.num_query_groups):
        heads = trial.random(5, 2, count // trial.config.tensor_model_parallel_size, stack.kv_channels)
        trial.compare_kernel(kernels.rotate, [heads], torch.cat([angles, angles], -1))


def _swiglu(trial: Trial) -> None:
    width = trial.stack.ffn_hidden_size // trial.config.tensor_model_parallel_size
    trial.compare_kernel(kernels.swiglu, [trial.random(5, 2, 2 * width)])


def _dropout(trial: Trial) -> None:
    places = (torch.arange(10, device=trial.device).view(5, 2) << 32) + 7
    values = trial.random(5, 2, trial.stack.hidden_size)
    trial.compare_kernel(kernels.dropout, [values], places, 2**62 + 1, 6, DROPOUT_PROB, backward=False)


def _add_matmul(trial: Trial) -> None:
    def added_by(add: Callable[..., Tensor], left: Tensor, right: Tensor) -> Tensor:
        total = torch.ones(8 + len(left), len(right), device=trial.device)
        add(left, right, total[8:])  # A slice, as in the output layer.
        return total

    kernel = kernels.add_product
    for left in (trial.random(7, 16).T, trial.random(16, 7)):
        inputs = [left, trial.random(7, 24).T]
        trial.compare(partial(added_by, kernel.fused), partial(added_by, kernel.plain), inputs, backward=False)


def _grouped_matmul(trial: Trial) -> None:
    # Runs of any length, among them an empty one and one of several tiles.
    runs = Runs(torch.tensor([5, 5, 6, 6 + LONG], dtype=torch.int32, device=trial.device))
    trial.compare_kernel(kernels.grouped_product, [trial.random(6 + LONG, 32), trial.random(4, 48, 32)], runs)


def _sum_rows(trial: Trial) -> None:
    stack = trial.stack
    assert isinstance(stack, GPTArchitecture)
    for terms in {1, stack.moe_router_topk}:
        index = torch.randint(7, (5, terms), generator=trial.generator).to(trial.device)
        trial.compare_kernel(kernels.sum_rows, [trial.random(7, stack.hidden_size)], index, backward=False)


def _tile_statistics(trial: Trial) -> None:
    def as_logits(function: Callable[..., Tensor], labels: Tensor, logits: Tensor) -> Tensor:
        """Put the three statistics on one scale, so that none hides an error in another."""
        of_label, highest, mass = function(logits, labels).T
        return torch.stack([of_label, highest, mass.log()])

    kernel = kernels.tile_statistics
    for logits, labels in _tiles(trial):
        fused, plain = (partial(as_logits, function, labels) for function in (kernel.fused, kernel.plain))
        trial.compare(fused, plain, [logits], backward=False)


def _tile_gradient(trial: Trial) -> None:
    for logits, labels in _tiles(trial):
        statistics = kernels.tile_statistics.plain(logits.clone(), labels)
        trial.compare_kernel(
            kernels.tile_gradient, [logits], labels, statistics, trial.random(5).float(), backward=False
        )


def _tiles(trial: Trial) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield logits and labels for each width of this rank's tiles. Two of the labels are in other tiles."""
    group = trial.groups.tensor
    rows_per_rank = trial.stage.padded(trial.vocab_size) // group.size()
    runs = vocabulary_runs(trial.vocab_size, rows_per_rank, group.rank(), trial.device)
    for width in {rows.stop - rows.start for rows in runs}:
        yield 3 * trial.random(5, width), torch.tensor([0, -1, width - 1, width, width // 2], device=trial.device)


CHECKS = {
    kernels.rms_norm: _rms_norm,
    kernels.rotate: _rotate,
    kernels.swiglu: _swiglu,
    kernels.dropout: _dropout,
    kernels.add_product: _add_matmul,
    kernels.grouped_product: _grouped_matmul,
    kernels.sum_rows: _sum_rows,
    kernels.tile_statistics: _tile_statistics,
    kernels.tile_gradient: _tile_gradient,
}
