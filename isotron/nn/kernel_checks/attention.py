"""The checks of torch's flash attention and of our tiled kernel, each over several tiles."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from isotron.configs.architecture import EncoderDecoderStack
from isotron.data.batching.micro_batches import PLACE_BITS
from isotron.nn import kernels
from isotron.nn.attention.masks import Blocks
from isotron.nn.attention.scoring import Bias, Scoring
from isotron.nn.dropout import Mask
from isotron.nn.kernel_checks.trial import DROPOUT_PROB, LONG, SOFTMAX_SCALE, Trial, with_last_arguments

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
            assert isinstance(trial.stack, EncoderDecoderStack)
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


CHECKS = {
    kernels.attention: _flash_attention,
    kernels.attention_over_cache: _flash_attention_over_cache,
    kernels.tiled_attention: _tiled_attention,
}
