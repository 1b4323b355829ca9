"""A check for each of `kernels`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.engine.kernel_checks.trial import DROPOUT_PROB, SOFTMAX_SCALE, Trial
from isotron.engine.nn import kernels
from isotron.engine.nn.output_layer import vocabulary_runs


def _attention(trial: Trial) -> None:
    whole_segments = trial.blocks([[0, 9, 0, 9], [0, 1, 9, 10], [0, 38, 10, 48]], 48)
    _compare(trial, kernels.attention, trial.heads(1, 48, 48), whole_segments, 0.0, SOFTMAX_SCALE)
    # Fewer queries than keys, as under context parallelism and in cross-attention.
    shared_keys = trial.blocks([[0, 4, 0, 7], [0, 6, 0, 20], [0, 2, 20, 22]], 24)
    _compare(trial, kernels.attention, trial.heads(1, 12, 24), shared_keys, 0.0, SOFTMAX_SCALE)
    if trial.is_causal:
        shared_prefix = trial.blocks([[0, 20, 0, 20], [0, 0, 0, 7], [0, 4, 20, 24]], 24)
        _compare(trial, kernels.attention, trial.heads(1, 24, 24), shared_prefix, 0.0, SOFTMAX_SCALE)
    if trial.has_kernel_dropout:
        attend = _given(kernels.attention.fused, whole_segments, DROPOUT_PROB, SOFTMAX_SCALE)
        trial.check_dropout(attend, trial.heads(1, 48, 48))


def _attention_over_cache(trial: Trial) -> None:
    padded_prompts = trial.blocks([[0, 3, 0, 3], [0, 6, 3, 9], [1, 9, 0, 9]], 16)
    next_tokens = trial.blocks([[0, 1, 6, 10], [1, 1, 5, 10]], 16)
    for queries, blocks in ((9, padded_prompts), (1, next_tokens)):
        heads = trial.heads(2, queries, 16)
        _compare(trial, kernels.attention_over_cache, heads, blocks, 0.0, SOFTMAX_SCALE, backward=False)


def _rms_norm(trial: Trial) -> None:
    size = trial.stack.hidden_size
    _compare(trial, kernels.rms_norm, [trial.random(5, 2, size), trial.random(size)], trial.stack.layernorm_epsilon)


def _rotate(trial: Trial) -> None:
    stack = trial.stack
    assert isinstance(stack, GPTArchitecture)
    angles = trial.random(5, 2, 1, stack.turned_channels // 2).float()
    for count in (stack.num_attention_heads, stack.num_query_groups):
        heads = trial.random(5, 2, count // trial.config.tensor_model_parallel_size, stack.kv_channels)
        _compare(trial, kernels.rotate, [heads], torch.cat([angles, angles], -1))


def _swiglu(trial: Trial) -> None:
    width = trial.stack.ffn_hidden_size // trial.config.tensor_model_parallel_size
    _compare(trial, kernels.swiglu, [trial.random(5, 2, 2 * width)])


def _dropout(trial: Trial) -> None:
    places = (torch.arange(10, device=trial.device).view(5, 2) << 32) + 7
    values = trial.random(5, 2, trial.stack.hidden_size)
    _compare(trial, kernels.dropout, [values], places, 2**62 + 1, 6, DROPOUT_PROB, backward=False)


def _add_product(trial: Trial) -> None:
    def added_by(add: Callable[..., Tensor], left: Tensor, right: Tensor) -> Tensor:
        total = torch.ones(8 + len(left), len(right), device=trial.device)
        add(left, right, total[8:])  # A slice, as in the output layer.
        return total

    kernel = kernels.add_product
    for left in (trial.random(7, 16).T, trial.random(16, 7)):
        inputs = [left, trial.random(7, 24).T]
        trial.compare(partial(added_by, kernel.fused), partial(added_by, kernel.plain), inputs, backward=False)


def _grouped_product(trial: Trial) -> None:
    counts = torch.tensor([5, 0, 1, 17])  # Runs of any length, and an expert without a token.
    inputs = [trial.random(int(counts.sum()), 32), trial.random(len(counts), 48, 32)]
    _compare(trial, kernels.grouped_product, inputs, counts)


def _tile_statistics(trial: Trial) -> None:
    def as_logits(function: Callable[..., Tensor], labels: Tensor, logits: Tensor) -> Tensor:
        """So that none of the three hides an error in another."""
        of_label, highest, mass = function(logits, labels).T
        return torch.stack([of_label, highest, mass.log()])

    kernel = kernels.tile_statistics
    for logits, labels in _tiles(trial):
        fused, plain = (partial(as_logits, function, labels) for function in (kernel.fused, kernel.plain))
        trial.compare(fused, plain, [logits], backward=False)


def _tile_gradient(trial: Trial) -> None:
    for logits, labels in _tiles(trial):
        statistics = kernels.tile_statistics.plain(logits.clone(), labels)
        _compare(trial, kernels.tile_gradient, [logits], labels, statistics, trial.random(5).float(), backward=False)


def _tiles(trial: Trial) -> Iterator[tuple[Tensor, Tensor]]:
    """Logits and labels for each width of this rank's tiles. Two of the labels lie in other tiles."""
    group = trial.groups.tensor
    rows_per_rank = trial.stage.padded(trial.vocab_size) // group.size()
    runs = vocabulary_runs(trial.vocab_size, rows_per_rank, group.rank(), trial.device)
    for width in {rows.stop - rows.start for rows in runs}:
        yield 3 * trial.random(5, width), torch.tensor([0, -1, width - 1, width, width // 2], device=trial.device)


def _compare(trial: Trial, kernel: kernels.Kernel, inputs: Sequence[Tensor], *rest: Any, backward: bool = True) -> None:
    trial.compare(_given(kernel.fused, *rest), _given(kernel.plain, *rest), inputs, backward=backward)


def _given(function: Callable[..., Tensor], *last_arguments: Any) -> Callable[..., Tensor]:
    return lambda *inputs: function(*inputs, *last_arguments)


CHECKS = {
    kernels.attention: _attention,
    kernels.attention_over_cache: _attention_over_cache,
    kernels.rms_norm: _rms_norm,
    kernels.rotate: _rotate,
    kernels.swiglu: _swiglu,
    kernels.dropout: _dropout,
    kernels.add_product: _add_product,
    kernels.grouped_product: _grouped_product,
    kernels.tile_statistics: _tile_statistics,
    kernels.tile_gradient: _tile_gradient,
}
