"""A check for each kernel in `kernels.py`. Attention's inputs span several tiles."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from isotron.configs.architecture import BertArchitecture, EncoderDecoderStack, GPTArchitecture
from isotron.data.batching.micro_batches import PLACE_BITS
from isotron.nn import kernels
from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.scoring import Bias, Scoring
from isotron.nn.cpu_kernels import Runs
from isotron.nn.dropout import Mask
from isotron.nn.kernel_checks.trial import DROPOUT_PROB, LONG, SOFTMAX_SCALE, Trial, with_last_arguments
from isotron.nn.output_layer import vocabulary_runs

_WHOLE_SEGMENTS = [[0, 9, 0, 9], [0, 1, 9, 10], [0, LONG, 10, 10 + LONG]]
_FEWER_QUERIES = [[0, 4, 0, 7], [0, LONG // 2, 0, LONG], [0, 2, LONG + 3, LONG + 5]]
"""Blocks as in context parallelism and cross-attention. No query sees the three keys before the last block's."""
_SHARED_PREFIX = [[0, LONG, 0, LONG], [0, 0, 0, LONG // 2 + 1], [0, 10, LONG, LONG + 10]]
_ROW_LENGTH = LONG + 10
_CAP = 1.5
"""A low cap, because the model's own would leave these small scores unchanged."""


def _flash_attention(trial: Trial) -> None:
    for table, window in product(_tables(trial), trial.windows):
        blocks = trial.blocks(table, _ROW_LENGTH, window)
        trial.compare_kernel(kernels.attention, _heads_for(trial, blocks), blocks, 0.0, SOFTMAX_SCALE)
        if trial.has_kernel_dropout and table is _WHOLE_SEGMENTS:
            attend = with_last_arguments(kernels.attention.fused, blocks, DROPOUT_PROB, SOFTMAX_SCALE)
            trial.check_dropout(attend, _heads_for(trial, blocks))


def _flash_attention_over_cache(trial: Trial) -> None:
    padded_prompts = [[0, 3, 0, 3], [0, LONG - 3, 3, LONG], [1, LONG, 0, LONG]]
    next_tokens = [[0, 1, 6, LONG + 1], [1, 1, 5, LONG + 1]]
    for (queries, table), window in product([(LONG, padded_prompts), (1, next_tokens)], trial.windows):
        heads = trial.heads(2, queries, _ROW_LENGTH)
        blocks = trial.blocks(table, _ROW_LENGTH, window)
        trial.compare_kernel(kernels.attention_over_cache, heads, blocks, 0.0, SOFTMAX_SCALE, backward=False)


def _tiled_attention(trial: Trial) -> None:
    """Check each set of features that the job compiles. A kernel that compiles may still be too large to launch."""
    tables = _tables(trial)
    # Cross-attention has no bias, and validation has no dropout.
    biases = {trial.has_bias, trial.has_bias and not trial.is_causal}
    dropouts = {trial.config.attention_dropout > 0, False}
    for window, has_bias, has_dropout in product(trial.windows, biases, dropouts):
        blocks = trial.blocks(_end_to_end(tables), len(tables) * _ROW_LENGTH, window)
        inputs = _heads_for(trial, blocks)
        _, queries, heads, _ = inputs[0].shape
        if has_bias:
            assert isinstance(trial.stack, EncoderDecoderStack | BertArchitecture)
            inputs.append(trial.random(heads, 2 * trial.stack.relative_attention_max_distance + 1))
        places = torch.arange(queries) + (torch.arange(heads)[:, None] << PLACE_BITS)
        mask = Mask(places.to(trial.device), 2**63 - 1, DROPOUT_PROB) if has_dropout else None
        kernel = kernels.tiled_attention
        cap = _CAP if trial.has_cap else None
        fused, plain = (partial(_attend, each, blocks, cap, mask) for each in (kernel.fused, kernel.plain))
        trial.compare(fused, plain, inputs, backward=has_dropout or not trial.config.attention_dropout)


def _tables(trial: Trial) -> list[list[list[int]]]:
    return [_WHOLE_SEGMENTS, _FEWER_QUERIES, *([_SHARED_PREFIX] if trial.is_causal else [])]


def _attend(
    function: Callable[..., Tensor], blocks: Blocks, cap: float | None, mask: Mask | None, *inputs: Tensor
) -> Tensor:
    """Call either form of the tiled attention. A fourth input is the bias's table."""
    bias = Bias(lambda: inputs[3]) if len(inputs) > 3 else None
    return function(*inputs[:3], blocks, Scoring(SOFTMAX_SCALE, cap, bias, dropout=mask))


def _end_to_end(tables: list[list[list[int]]]) -> list[list[int]]:
    """Join tables of one row each into the table of one longer row."""
    return [
        [0, count, start + index * _ROW_LENGTH, stop + index * _ROW_LENGTH]
        for index, table in enumerate(tables)
        for _, count, start, stop in table
    ]


def _heads_for(trial: Trial, blocks: Blocks) -> list[Tensor]:
    return trial.heads(1, int(blocks.sizes[0].sum()), blocks.row_length)


def _rms_norm(trial: Trial) -> None:
    size = trial.stack.hidden_size
    trial.compare_kernel(
        kernels.rms_norm, [trial.random(5, 2, size), trial.random(size)], trial.stack.layernorm_epsilon
    )


def _rotate(trial: Trial) -> None:
    stack = trial.stack
    angles = trial.random(5, 2, 1, stack.rotary_channels // 2).float()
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

    kernel = kernels.add_matmul
    for left in (trial.random(7, 16).T, trial.random(16, 7)):
        inputs = [left, trial.random(7, 24).T]
        trial.compare(partial(added_by, kernel.fused), partial(added_by, kernel.plain), inputs, backward=False)


def _grouped_matmul(trial: Trial) -> None:
    # Runs of any length, among them an empty one and one of several tiles.
    runs = Runs(torch.tensor([5, 5, 6, 6 + LONG], dtype=torch.int32, device=trial.device))
    trial.compare_kernel(kernels.grouped_matmul, [trial.random(6 + LONG, 32), trial.random(4, 48, 32)], runs)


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
    kernels.attention: _flash_attention,
    kernels.attention_over_cache: _flash_attention_over_cache,
    kernels.tiled_attention: _tiled_attention,
    kernels.rms_norm: _rms_norm,
    kernels.rotate: _rotate,
    kernels.swiglu: _swiglu,
    kernels.dropout: _dropout,
    kernels.add_matmul: _add_matmul,
    kernels.grouped_matmul: _grouped_matmul,
    kernels.sum_rows: _sum_rows,
    kernels.tile_statistics: _tile_statistics,
    kernels.tile_gradient: _tile_gradient,
}
