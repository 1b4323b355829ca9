"""RoPE, SwiGLU, dropout, expert dispatch and cross-entropy in Triton. Each is one pass, computed in fp32.

`cpu_kernels` has the plain functions of the same names, and says what they compute. The number of rows is never
compiled in, so micro-batches of new lengths compile nothing.

Triton takes a scalar's annotation as its type, and reads `int` as 32 bits, so every scalar states its width. It also
compiles a kernel again when an integer is 1 or a multiple of 16, or a pointer is aligned, unless it is told not to.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from isotron.nn.cpu_kernels import Rotation, dropout_levels, rotary_tables

_BLOCK_ELEMENTS = 2048
"""The elements that a program handles at a time: sixteen for each of its threads."""


def launcher(kernel: Any, *grid: int) -> Callable[..., None]:
    """Return the function that launches a kernel. Newer versions of Triton fuse multiply-adds only on request."""
    return partial(kernel[grid], enable_fp_fusion=True)


def _in_blocks(kernel: Any, num_rows: int, width: int, widest: int | None = None) -> Callable[..., None]:
    """Return the function that launches a program for each block of a matrix. `widest` fixes a block's width."""
    rows, columns = _block(widest or width)
    launch = launcher(kernel, triton.cdiv(num_rows, rows), triton.cdiv(width, columns))
    return partial(launch, num_rows=num_rows, ROWS=rows, COLUMNS=columns)


def _block(width: int) -> tuple[int, int]:
    """Choose the rows and the columns of a program's block."""
    columns = min(triton.next_power_of_2(width), _BLOCK_ELEMENTS)
    return _BLOCK_ELEMENTS // columns, columns


@triton.jit
def _own_rows(num_rows: tl.int32, ROWS: tl.constexpr) -> Any:
    """Return this program's rows, and which exist. They are 64-bit, because a tensor may have over 2**31 elements."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, rows < num_rows


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    return Rotation.apply(_rotated, heads, *rotary_tables(angles, torch.float32))


def _rotated(heads: Tensor, cosines: Tensor, sines: Tensor, direction: int) -> Tensor:
    length, batch, num_heads, channels = heads.shape
    half = cosines.shape[-1] // 2
    heads = heads.contiguous()
    output = torch.empty_like(heads) if 2 * half == channels else heads.clone()
    launch = _in_blocks(_rotate_kernel, length * batch * num_heads, half)
    launch(heads, cosines, sines, output, HEADS=num_heads, CHANNELS=channels, HALF=half, DIRECTION=direction)
    return output


@triton.jit(do_not_specialize=["num_rows"])
def _rotate_kernel(
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    output: tl.tensor,
    num_rows: tl.int32,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HALF: tl.constexpr,
    DIRECTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Apply RoPE. A row is one head of one token."""
    rows, is_row = _own_rows(num_rows, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = is_row[:, None] & (columns < HALF)
    in_table = (rows[:, None] // HEADS) * (2 * HALF) + HALF + columns  # The second half's sines are positive.
    cosine = tl.load(cosines + in_table, mask)
    sine = tl.load(sines + in_table, mask) * DIRECTION
    offsets = rows[:, None] * CHANNELS + columns
    first = tl.load(heads + offsets, mask).to(tl.float32)
    second = tl.load(heads + offsets + HALF, mask).to(tl.float32)
    tl.store(output + offsets, first * cosine - second * sine, mask)
    tl.store(output + offsets + HALF, second * cosine + first * sine, mask)


def swiglu(both: Tensor) -> Tensor:
    return _SwiGLU.apply(both.contiguous())


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        output = both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
        _over_both_halves(_swiglu_kernel, both, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        both_grad = torch.empty_like(both)
        _over_both_halves(_swiglu_backward_kernel, both, grads[0].contiguous(), both_grad)
        return both_grad


def _over_both_halves(kernel: Any, both: Tensor, *others: Tensor) -> None:
    width = both.shape[-1] // 2
    _in_blocks(kernel, both.shape[:-1].numel(), width)(both, *others, WIDTH=width)


@triton.jit(do_not_specialize=["num_rows"])
def _swiglu_kernel(
    both: tl.tensor,
    output: tl.tensor,
    num_rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, is_row = _own_rows(num_rows, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = is_row[:, None] & (columns < WIDTH)
    offsets = rows[:, None] * (2 * WIDTH) + columns
    gate = tl.load(both + offsets, mask).to(tl.float32)
    value = tl.load(both + offsets + WIDTH, mask).to(tl.float32)
    tl.store(output + rows[:, None] * WIDTH + columns, gate * tl.sigmoid(gate) * value, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _swiglu_backward_kernel(
    both: tl.tensor,
    output_grad: tl.tensor,
    both_grad: tl.tensor,
    num_rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, is_row = _own_rows(num_rows, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = is_row[:, None] & (columns < WIDTH)
    offsets = rows[:, None] * (2 * WIDTH) + columns
    gate = tl.load(both + offsets, mask).to(tl.float32)
    value = tl.load(both + offsets + WIDTH, mask).to(tl.float32)
    grad = tl.load(output_grad + rows[:, None] * WIDTH + columns, mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(both_grad + offsets, grad * value * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(both_grad + offsets + WIDTH, grad * gate * sigmoid, mask)


def dropout(values: Tensor, places: Tensor, seed: int, first_channel: int, prob: float) -> Tensor:
    values = values.contiguous()
    output = torch.empty_like(values)
    width = values.shape[-1]
    threshold, gain = dropout_levels(prob)
    # The block does not follow the width, because in attention the width is a sequence length.
    launch = _in_blocks(_dropout_kernel, places.numel(), width, widest=256)
    launch(values, places.contiguous(), output, width, seed, first_channel, threshold, gain)
    return output


@triton.jit(do_not_specialize=["places", "num_rows", "seed", "first_channel", "threshold"])
def _dropout_kernel(
    values: tl.tensor,
    places: tl.tensor,
    output: tl.tensor,
    width: tl.int32,
    seed: tl.int64,
    first_channel: tl.int32,
    threshold: tl.int32,
    gain: tl.float32,
    num_rows: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, is_row = _own_rows(num_rows, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = is_row[:, None] & (columns < width)
    channels = first_channel + columns
    draws = splitmix(channels // 4, splitmix(tl.load(places + rows, is_row), seed)[:, None])
    offsets = rows[:, None] * width + columns
    factors = tl.where(is_kept(draws, channels % 4, threshold), gain, 0.0)
    tl.store(output + offsets, tl.load(values + offsets, mask).to(tl.float32) * factors, mask)


@triton.jit
def splitmix(counters: tl.tensor, seeds: tl.tensor) -> Any:
    """Return the draws of the SplitMix64 streams `seeds` at `counters`."""
    state = seeds.to(tl.uint64) + counters.to(tl.uint64) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def is_kept(draws: tl.tensor, quarters: tl.tensor, threshold: tl.tensor) -> Any:
    """Compare one 16-bit quarter of each draw with the threshold. As in the plain code, the quarter is signed."""
    # With the quarter at the top of 32 bits, the bits below it cannot change the comparison.
    on_top = (draws << (48 - 16 * quarters).to(tl.uint64) >> 32).to(tl.int32)
    return on_top >= (threshold - 2**15) * 2**16


def sum_rows(rows: Tensor, index: Tensor) -> Tensor:
    num_rows, terms = index.shape
    width = rows.shape[1]
    output = rows.new_empty(num_rows, width)
    launch = _in_blocks(_sum_rows_kernel, num_rows, width)
    launch(rows.contiguous(), index.contiguous(), output, TERMS=terms, WIDTH=width)
    return output


@triton.jit(do_not_specialize=["num_rows"])
def _sum_rows_kernel(
    inputs: tl.tensor,
    index: tl.tensor,
    output: tl.tensor,
    num_rows: tl.int32,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, is_row = _own_rows(num_rows, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = is_row[:, None] & (columns < WIDTH)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for term in tl.static_range(TERMS):
        sources = tl.load(index + rows * TERMS + term, is_row, 0)
        total += tl.load(inputs + sources[:, None] * WIDTH + columns, mask, 0.0).to(tl.float32)
    tl.store(output + rows[:, None] * WIDTH + columns, total, mask)


def tile_statistics(logits: Tensor, labels: Tensor) -> Tensor:
    num_rows, width = logits.shape
    statistics = logits.new_empty(num_rows, 3, dtype=torch.float32)
    rows, columns = _block(width)
    launch = launcher(_statistics_kernel, triton.cdiv(num_rows, rows))
    launch(logits.contiguous(), labels.contiguous(), statistics, num_rows, width, rows, columns)
    return statistics


@triton.jit(do_not_specialize=["num_rows"])
def _statistics_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    statistics: tl.tensor,
    num_rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, is_row = _own_rows(num_rows, ROWS)
    highest = tl.full([ROWS], -3e38, tl.float32)  # Not -inf, which would make NaN in a row that does not exist.
    mass = tl.zeros([ROWS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        mask = is_row[:, None] & (columns < WIDTH)
        block = tl.where(mask, tl.load(logits + rows[:, None] * WIDTH + columns, mask).to(tl.float32), float("-inf"))
        higher = tl.maximum(highest, tl.max(block, 1))
        mass = mass * tl.exp(highest - higher) + tl.sum(tl.exp(block - higher[:, None]), 1)
        highest = higher
    label = tl.load(labels + rows, is_row)
    is_here = is_row & (label >= 0) & (label < WIDTH)
    of_label = tl.where(is_here, tl.load(logits + rows * WIDTH + label, is_here).to(tl.float32), 0.0)
    tl.store(statistics + 3 * rows, of_label, is_row)
    tl.store(statistics + 3 * rows + 1, highest, is_row)
    tl.store(statistics + 3 * rows + 2, mass, is_row)


def tile_gradient(logits: Tensor, labels: Tensor, statistics: Tensor, loss_grad: Tensor) -> Tensor:
    num_rows, width = logits.shape
    logits = logits.contiguous()
    launch = _in_blocks(_gradient_kernel, num_rows, width)
    launch(logits, labels.contiguous(), statistics.contiguous(), loss_grad.contiguous(), WIDTH=width)
    return logits


@triton.jit(do_not_specialize=["num_rows"])
def _gradient_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    statistics: tl.tensor,
    loss_grad: tl.tensor,
    num_rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, is_row = _own_rows(num_rows, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = is_row[:, None] & (columns < WIDTH)
    label = tl.load(labels + rows, is_row)[:, None]
    highest = tl.load(statistics + 3 * rows + 1, is_row)[:, None]
    mass = tl.load(statistics + 3 * rows + 2, is_row, other=1.0)[:, None]
    scale = tl.load(loss_grad + rows, is_row)[:, None]
    pointers = logits + rows[:, None] * WIDTH + columns
    probs = tl.exp(tl.load(pointers, mask).to(tl.float32) - highest) / mass
    tl.store(pointers, tl.where(columns == label, probs - 1, probs) * scale, mask)
