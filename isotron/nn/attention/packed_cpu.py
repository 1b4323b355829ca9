"""Attention over a packed row on the CPU, with no mask and no copy of a shared prefix's keys.

The scores are cut into pieces that torch's flash kernel takes as they are: a causal square for each block's own
tokens, and a full rectangle for each run of earlier keys. All branches of a prefix share one rectangle. A query's
pieces are then combined by their log-sum-exp, which gives the softmax over all its keys.
"""

from bisect import bisect_left
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotron.nn.attention.blocks import Blocks

# The public function returns no log-sum-exp.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _Piece(NamedTuple):
    queries: slice
    keys: slice
    is_causal: bool = False


def suits_pieces(query: Tensor, blocks: Blocks) -> bool:
    """Tell whether this is the fastest path. In half precision, plain matmuls are faster unless keys are shared."""
    is_packed = len(query) == 1 and len(blocks.table) > 1
    return query.is_cpu and is_packed and not blocks.hides_keys and (query.dtype.itemsize >= 4 or blocks.has_prefixes)


def attention_in_pieces(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scale: float | None) -> Tensor:
    """Attend over `[1, length, heads, channels]`. The kernel is slow in half precision, so it gets fp32."""
    wide = torch.promote_types(query.dtype, torch.float32)
    heads_first = (tensor.to(wide).transpose(1, 2) for tensor in (query, key, value))
    return _InPieces.apply(*heads_first, blocks, scale).transpose(1, 2).to(query.dtype)


class _InPieces(torch.autograd.Function):
    """Piecewise attention over `[1, heads, length, channels]`."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scale: float | None) -> Tensor:
        def attend(piece: _Piece) -> tuple[Tensor, Tensor]:
            queries, keys, is_causal = piece
            return _flash(query[:, :, queries], key[:, :, keys], value[:, :, keys], 0.0, is_causal, scale=scale)

        own, earlier = _pieces(blocks)
        outputs, sums = zip(*map(attend, own), strict=True)
        output = _joined(outputs)
        log_sums = _joined(sums)
        for piece in earlier:
            part, log_sum = attend(piece)
            so_far = log_sums[:, :, piece.queries]
            output[:, :, piece.queries].lerp_(part, (log_sum - so_far).sigmoid_()[..., None])
            so_far.copy_(torch.logaddexp(so_far, log_sum))
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.pieces = own, earlier
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        """Sum the pieces' gradients. Each is exact, given the whole softmax's output and log-sum-exp."""
        query, key, value, output, log_sums = ctx.saved_tensors
        own, earlier = ctx.pieces
        key_grad = torch.zeros_like(key)
        value_grad = torch.zeros_like(value)
        # The kernel gives each thread whole heads of keys. With a view of them for each query head, fewer threads idle.
        groups = key.shape[1]
        by_query = [each[0].unflatten(0, (groups, -1)) for each in (grads[0], query, output, log_sums)]
        by_key = [each[0, :, None].expand(-1, query.shape[1] // groups, -1, -1) for each in (key, value)]

        def query_grad_of(piece: _Piece) -> Tensor:
            grad, queries, *whole = (each[:, :, piece.queries] for each in by_query)
            keys, values = (each[:, :, piece.keys] for each in by_key)
            results = _flash_backward(grad, queries, keys, values, *whole, 0.0, piece.is_causal, scale=ctx.scale)
            for total, part in zip((key_grad, value_grad), results[1:], strict=True):
                total[0, :, piece.keys].add_(part.sum(1) if part.shape[1] > 1 else part[:, 0])
            return results[0].permute(2, 0, 1, 3)

        query_grad = torch.cat([query_grad_of(piece) for piece in own])
        for piece in earlier:
            query_grad[piece.queries].add_(query_grad_of(piece))
        return query_grad.flatten(1, 2).transpose(0, 1)[None], key_grad, value_grad, None, None


def _joined(parts: Any) -> Tensor:
    """Concatenate along the length, into memory that has the length outermost, as the kernel and the layers do."""
    return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)


@lru_cache(maxsize=4)  # All layers use the same pieces.
def _pieces(blocks: Blocks) -> tuple[list[_Piece], list[_Piece]]:
    """List one piece for each block, which together cover all queries in order, and the pieces of earlier keys."""
    own = []
    seen: list[tuple[slice, int, int]] = []
    runs = []
    first = 0
    for _, count, start, stop in blocks.table.tolist():
        last_keys = stop - count if blocks.is_causal or not count else start
        runs.append((start, last_keys))
        if count:
            queries = slice(first, first + count)
            own.append(_Piece(queries, slice(last_keys, stop), blocks.is_causal))
            seen += [(queries, *run) for run in runs if run[0] < run[1]]
            runs = []
            first += count

    # Branches leave a prefix at different keys. Between two such keys, neighbouring blocks see the same.
    cuts = sorted({key for _, start, stop in seen for key in (start, stop)})
    by_keys: dict[tuple[int, int], list[slice]] = {}
    for queries, start, stop in seen:
        for keys in pairwise(cuts[bisect_left(cuts, start) : bisect_left(cuts, stop) + 1]):
            spans = by_keys.setdefault(keys, [])
            is_next = bool(spans) and spans[-1].stop == queries.start
            spans.append(slice(spans.pop().start, queries.stop) if is_next else queries)
    return own, [_Piece(queries, slice(*keys)) for keys, spans in by_keys.items() for queries in spans]
