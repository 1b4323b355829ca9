"""What a CPU rank keeps resident beyond its live tensors, with glibc set up by `keep_freed_memory`.

A large tensor is mapped on its own, and unmapped when it is freed. The others come from a heap that never shrinks.
The shares and sizes here were measured, and `python -m benchmarks.plan_accuracy` checks them.
"""

import math
from collections import Counter

import torch

from isotron.allocator import MMAP_THRESHOLD
from isotron.configs.architecture import Architecture, GPTArchitecture
from isotron.nn.cpu_kernels import _HAS_ONEDNN, _ONEDNN_FROM, _PREFERS_ONEDNN
from isotron.planning.activations import Footprint, Tensors, total
from isotron.planning.machine import MIB
from isotron.planning.workload import Load

_HOLES_LEFT = 0.8  # The others merge with a neighbour, and so become large enough.
_DRIFT = 0.15  # Of the heap, for each doubling of the number of lengths that it has served.
_MOST_DRIFT = 0.6

_KERNEL_BYTES = 0.7 * MIB
_MOST_KERNEL_BYTES = 900 * MIB
_PRODUCTS_PER_MICRO_BATCH = 18  # Four linear layers and two tiles of the output layer, each forward and twice back.
_PRODUCTS_PER_ATTENTION = 6
_EXPERTS_SHAPES = 6 * 24  # Two matrices, forward and twice back, at the few lengths to which their tokens are padded.


def beyond_the_step(size: float, step: Footprint) -> float:
    """What a large tensor that comes after the backward pass adds. By then, the step's mapped tensors are gone."""
    tensors = step.kept + step.working
    return max(size - total(tensors) + total(_on_heap(tensors)), 0)


def unused_heap(step: Footprint, load: Load) -> float:
    holes = _HOLES_LEFT * _holes(_on_heap(step.kept), _on_heap(step.freed))
    # A tensor just above the threshold is below it in a shorter micro-batch.
    limit = MMAP_THRESHOLD * load.spread
    heap = total([(size, count) for size, count in step.kept + step.working if size < limit])
    drift = min(_DRIFT * math.log2(max(load.distinct_lengths, 1)), _MOST_DRIFT)
    return holes + total(_on_heap(step.working)) + drift * heap


def compiled_kernels(load: Load, dtype: torch.dtype, width: int, architecture: Architecture) -> float:
    """oneDNN compiles a matrix product for each new shape, and keeps the latest. Its caches level off gradually."""
    if not _takes_onednn(dtype, multiplications=load.typical_tokens * width**2):
        return 0
    shapes = _PRODUCTS_PER_MICRO_BATCH * load.distinct_lengths
    if isinstance(architecture, GPTArchitecture) and architecture.num_moe_experts and architecture.moe_ffn_hidden_size:
        tokens_of_one = load.typical_tokens * architecture.moe_router_topk / architecture.num_moe_experts
        if _takes_onednn(dtype, multiplications=tokens_of_one * width * architecture.moe_ffn_hidden_size):
            shapes += _EXPERTS_SHAPES
    if dtype != torch.float32:
        shapes += _PRODUCTS_PER_ATTENTION * load.distinct_segments
    return _MOST_KERNEL_BYTES * (1 - math.exp(-shapes * _KERNEL_BYTES / _MOST_KERNEL_BYTES))


def _takes_onednn(dtype: torch.dtype, multiplications: float) -> bool:
    if not _HAS_ONEDNN:
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return dtype == torch.bfloat16 or (_PREFERS_ONEDNN and multiplications >= _ONEDNN_FROM)


def _on_heap(tensors: Tensors) -> Tensors:
    return [(size, count) for size, count in tensors if size < MMAP_THRESHOLD]


def _holes(kept: Tensors, freed: Tensors) -> float:
    """To align a tensor, glibc asks for a little more than its size. So only a smaller one can take a freed place."""
    kept_bytes = _bytes_by_size(kept)
    freed_bytes = _bytes_by_size(freed)
    holes = 0.0
    for size in sorted(kept_bytes | freed_bytes, reverse=True):
        holes = max(holes - kept_bytes[size] - freed_bytes[size], 0) + freed_bytes[size]
    return holes


def _bytes_by_size(tensors: Tensors) -> Counter[int]:
    totals = Counter[int]()
    for size, count in tensors:
        totals[round(size)] += round(size * count)
    return totals
