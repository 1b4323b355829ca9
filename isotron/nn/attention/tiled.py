"""Attention over a whole micro-batch in our own Triton kernels, for whatever torch's flash attention cannot do.

It takes one launch forward and two backward, and saves its inputs, its output and one number per query and head.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from isotron.nn.attention import tiled_kernels
from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.fused import end_to_end
from isotron.nn.attention.scoring import Scoring
from isotron.nn.attention.tiling import Tiles, Tiling
from isotron.nn.cpu_kernels import dropout_levels
from isotron.nn.triton_kernels import launcher


class TileShape(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# Tile shapes, keyed by the largest head size. They are chosen to fit shared memory and to spill few registers.
_ON_HOPPER = {
    64: TileShape(64, 64, 4, 2),
    128: TileShape(128, 64, 8, 2),
    256: TileShape(128, 32, 8, 2),
    512: TileShape(32, 32, 8, 1),
}
_ELSEWHERE = {
    64: TileShape(64, 64, 4, 2),
    128: TileShape(64, 32, 4, 2),
    256: TileShape(32, 32, 4, 1),
    512: TileShape(16, 16, 4, 1),
}
_IN_FP32 = {64: TileShape(32, 32, 8, 2), 128: TileShape(32, 16, 8, 2), 512: TileShape(16, 16, 8, 1)}
_cached_tiling = lru_cache(maxsize=4)(Tiling)  # As many as there are cached `Blocks`.


def _tile_shape(query: Tensor, has_bias: bool) -> TileShape:
    is_hopper = query.is_cuda and torch.cuda.get_device_capability(query.device)[0] == 9
    shapes = _IN_FP32 if query.dtype == torch.float32 else _ON_HOPPER if is_hopper else _ELSEWHERE
    shape = shapes[min(most for most in shapes if most >= query.shape[-1])]
    # A bias needs an address for each score, and so more registers.
    return shape._replace(keys=min(shape.keys, 32)) if has_bias else shape


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scoring: Scoring) -> Tensor:
    """Attend from `[rows, length, heads, channels]` to the same."""
    bias = None if scoring.bias is None else scoring.bias.by_distance().float().contiguous()
    sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
    output = _TiledAttention.apply(end_to_end(query), end_to_end(key), end_to_end(value), bias, sinks, blocks, scoring)
    return output.view(query.shape)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
        blocks: Blocks,
        scoring: Scoring,
    ) -> Tensor:
        num_queries, heads, _ = query.shape
        call = ctx.call = _Call(query, key, bias, blocks, scoring)
        output = torch.empty_like(query)
        log_sums = query.new_empty(heads, num_queries, dtype=torch.float32)
        inputs = query, key, value, bias, log_sums
        call.launch(tiled_kernels.forward_kernel, call.tiling.query_tiles, heads, output, sinks, *inputs)
        ctx.save_for_backward(output, sinks, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        output, sinks, *inputs = ctx.saved_tensors
        query, key, value, bias, log_sums = inputs
        call = ctx.call
        query_grad, key_grad, value_grad, mean_grads = map(torch.empty_like, (query, key, value, log_sums))
        # Each query writes a row of its own, so that no two programs add to the same entry.
        bias_grads = bias.new_zeros(*log_sums.shape, bias.shape[1]) if ctx.needs_input_grad[3] else None
        shared = grads[0].contiguous(), mean_grads, *inputs
        kernel = tiled_kernels.query_gradient_kernel
        call.launch(kernel, call.tiling.query_tiles, query.shape[1], query_grad, bias_grads, output, *shared)
        kernel = tiled_kernels.key_gradient_kernel
        call.launch(kernel, call.tiling.key_tiles, key.shape[1], key_grad, value_grad, *shared)

        bias_grad = None if bias_grads is None else bias_grads.sum(1)
        sinks_grad = None
        if ctx.needs_input_grad[4]:
            sink_probs = (sinks[:, None] * tiled_kernels.LOG2_E.value - log_sums).exp2()
            sinks_grad = -(sink_probs * mean_grads).sum(1)
        return query_grad, key_grad, value_grad, bias_grad, sinks_grad, None, None


class _Call:
    """The tiles and the settings that the three kernels of one call have in common."""

    def __init__(self, query: Tensor, key: Tensor, bias: Tensor | None, blocks: Blocks, scoring: Scoring) -> None:
        num_queries, heads, channels = query.shape
        shape = _tile_shape(query, has_bias=bias is not None)
        mask = scoring.dropout
        threshold, gain = dropout_levels(mask.prob) if mask else (0, 1.0)
        self.tiling = _cached_tiling(blocks, len(key), shape.queries, shape.keys)
        self._settings = {
            "positions": self.tiling.positions,
            "num_queries": num_queries,
            "behind": self.tiling.behind,
            "ahead": self.tiling.ahead,
            "scale": channels**-0.5 if scoring.scale is None else scoring.scale,
            "cap": None if scoring.cap is None else float(scoring.cap),
            "places": mask.places.contiguous() if mask else None,
            "seed": mask.seed if mask else 0,
            "threshold": threshold,
            "gain": gain,
            "HEADS": heads,
            "GROUPS": key.shape[1],
            "CHANNELS": channels,
            "REACH": 0 if bias is None else bias.shape[1] // 2,
            "HEIGHT": shape.queries,
            "WIDTH": shape.keys,
            "DEPTH": max(triton.next_power_of_2(channels), 16),
            "num_warps": shape.warps,
            "num_stages": shape.stages,
        }

    def launch(self, kernel: Any, tiles: Tiles, heads: int, *tensors: Tensor | None) -> None:
        """Run one program for each tile and head."""
        launcher(kernel, len(tiles.bounds), heads)(tiles.bounds, tiles.spans, *tensors, **self._settings)
