"""The Triton kernels of `tiled.py`: flash attention's forward and backward passes, over the tiles of `tiling.py`.

Queries, keys and values are `[tokens, heads, channels]`, and per-query statistics are `[heads, queries]`.
Scores are in fp32 and in base 2. One program writes each element, so there are no atomics and results are repeatable.
No length is compiled in. An argument that is None compiles its feature out.
"""

from typing import Any

import triton
import triton.language as tl

from isotron.nn.triton_kernels import is_kept, splitmix

LOG2_E = tl.constexpr(1.4426950408889634)
_NOT_COMPILED_IN = ["num_queries", "behind", "ahead", "seed", "threshold"]


@triton.jit(do_not_specialize=_NOT_COMPILED_IN)
def forward_kernel(
    tiles: tl.tensor,
    spans: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    bias: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    num_queries: tl.int32,
    behind: tl.int32,
    ahead: tl.int32,
    scale: tl.float32,
    cap: tl.tensor,
    places: tl.tensor,
    seed: tl.int64,
    threshold: tl.int32,
    gain: tl.float32,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute one head's output for a tile of queries, and the log of each query's softmax denominator."""
    start, stop, first_span, span_stop = _tile(tiles)
    head = tl.program_id(1)
    group = head // (HEADS // GROUPS)
    rows = tl.arange(0, HEIGHT)
    columns = _key_order(WIDTH)
    is_query = start + rows < stop
    per_query = head.to(tl.int64) * num_queries + start + rows
    queries = _load(query, start, rows, stop, head, HEADS, CHANNELS, DEPTH)
    query_positions = tl.load(positions + start + rows, is_query, 0)
    if places is not None:
        streams = splitmix(tl.load(places + per_query, is_query, 0), seed)

    # The running softmax starts with one key that has no value: the sink, or else one that any score outweighs.
    highest = tl.full([HEIGHT], -1e30, tl.float32)
    if sinks is not None:
        highest = tl.zeros([HEIGHT], tl.float32) + tl.load(sinks + head) * LOG2_E
    mass = tl.full([HEIGHT], 1, tl.float32)
    total = tl.zeros([HEIGHT, DEPTH], tl.float32)
    for span in range(first_span, span_stop):
        query_start, query_stop, key_start, key_stop, shift = _span(spans, span)
        in_span = (start + rows >= query_start) & (start + rows < query_stop)
        for first in range(key_start, key_stop, WIDTH):
            keys = _load(key, first, columns, key_stop, group, GROUPS, CHANNELS, DEPTH)
            values = _load(value, first, columns, key_stop, group, GROUPS, CHANNELS, DEPTH)
            key_positions = first + shift + columns
            is_seen = _is_seen(query_positions, in_span, key_positions, key_stop + shift, behind, ahead)
            scores, _ = _scores(queries, keys, query_positions, key_positions, is_seen, scale, cap, bias, head, REACH)
            higher = tl.maximum(highest, tl.max(scores, 1))
            weights = tl.exp2(scores - higher[:, None])
            decay = tl.exp2(highest - higher)
            mass = mass * decay + tl.sum(weights, 1)
            highest = higher
            if places is not None:
                weights = tl.where(_survives(streams, first + shift, threshold, HEIGHT, WIDTH), weights, 0.0)
            total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
    _store(output, total * (gain / mass)[:, None], start, rows, stop, head, HEADS, CHANNELS, DEPTH)
    tl.store(log_sums + per_query, highest + tl.log2(mass), is_query)


@triton.jit(do_not_specialize=_NOT_COMPILED_IN)
def query_gradient_kernel(
    tiles: tl.tensor,
    spans: tl.tensor,
    query_grad: tl.tensor,
    bias_grad: tl.tensor,
    output: tl.tensor,
    output_grad: tl.tensor,
    mean_grads: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    bias: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    num_queries: tl.int32,
    behind: tl.int32,
    ahead: tl.int32,
    scale: tl.float32,
    cap: tl.tensor,
    places: tl.tensor,
    seed: tl.int64,
    threshold: tl.int32,
    gain: tl.float32,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute one head's gradient for a tile of queries, and each query's share of the bias's gradient.

    It also writes `mean_grads`: the gradients of each query's probabilities, averaged under those probabilities.
    """
    start, stop, first_span, span_stop = _tile(tiles)
    head = tl.program_id(1)
    group = head // (HEADS // GROUPS)
    rows = tl.arange(0, HEIGHT)
    columns = _key_order(WIDTH)
    is_query = start + rows < stop
    per_query = head.to(tl.int64) * num_queries + start + rows
    queries = _load(query, start, rows, stop, head, HEADS, CHANNELS, DEPTH)
    grads = _load(output_grad, start, rows, stop, head, HEADS, CHANNELS, DEPTH)
    outputs = _load(output, start, rows, stop, head, HEADS, CHANNELS, DEPTH)
    mean_grad = tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1)
    tl.store(mean_grads + per_query, mean_grad, is_query)
    log_sum = tl.load(log_sums + per_query, is_query, 0.0)
    query_positions = tl.load(positions + start + rows, is_query, 0)
    if places is not None:
        streams = splitmix(tl.load(places + per_query, is_query, 0), seed)
    if bias_grad is not None:
        at_distance_0 = bias_grad + per_query * (2 * REACH + 1) + REACH
    far_behind = tl.zeros([HEIGHT], tl.float32)
    far_ahead = tl.zeros([HEIGHT], tl.float32)

    total = tl.zeros([HEIGHT, DEPTH], tl.float32)
    for span in range(first_span, span_stop):
        query_start, query_stop, key_start, key_stop, shift = _span(spans, span)
        in_span = (start + rows >= query_start) & (start + rows < query_stop)
        for first in range(key_start, key_stop, WIDTH):
            keys = _load(key, first, columns, key_stop, group, GROUPS, CHANNELS, DEPTH)
            values = _load(value, first, columns, key_stop, group, GROUPS, CHANNELS, DEPTH)
            key_positions = first + shift + columns
            is_seen = _is_seen(query_positions, in_span, key_positions, key_stop + shift, behind, ahead)
            scores, slope = _scores(
                queries, keys, query_positions, key_positions, is_seen, scale, cap, bias, head, REACH
            )
            prob_grads = tl.dot(grads, tl.trans(values), input_precision="ieee")
            if places is not None:
                survives = _survives(streams, first + shift, threshold, HEIGHT, WIDTH)
                prob_grads = tl.where(survives, prob_grads * gain, 0.0)
            score_grads = tl.exp2(scores - log_sum[:, None]) * (prob_grads - mean_grad[:, None])
            if bias_grad is not None:
                # A query has one key at each distance, so only the two entries for far keys are sums.
                distances = key_positions[None, :] - query_positions[:, None]
                tl.store(at_distance_0[:, None] + distances, score_grads, is_seen & (tl.abs(distances) < REACH))
                far_behind += tl.sum(tl.where(distances <= -REACH, score_grads, 0.0), 1)
                far_ahead += tl.sum(tl.where(distances >= REACH, score_grads, 0.0), 1)
            total = tl.dot((score_grads * slope).to(keys.dtype), keys, total, input_precision="ieee")
    _store(query_grad, total * scale, start, rows, stop, head, HEADS, CHANNELS, DEPTH)
    if bias_grad is not None:
        tl.store(at_distance_0 - REACH, far_behind, is_query)
        tl.store(at_distance_0 + REACH, far_ahead, is_query)


@triton.jit(do_not_specialize=_NOT_COMPILED_IN)
def key_gradient_kernel(
    tiles: tl.tensor,
    spans: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    output_grad: tl.tensor,
    mean_grads: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    bias: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    num_queries: tl.int32,
    behind: tl.int32,
    ahead: tl.int32,
    scale: tl.float32,
    cap: tl.tensor,
    places: tl.tensor,
    seed: tl.int64,
    threshold: tl.int32,
    gain: tl.float32,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute the gradients for a tile of one group's keys and values, summed over the group's heads."""
    start, stop, first_span, span_stop = _tile(tiles)
    group = tl.program_id(1)
    rows = tl.arange(0, HEIGHT)
    columns = _key_order(WIDTH)
    keys = _load(key, start, columns, stop, group, GROUPS, CHANNELS, DEPTH)
    values = _load(value, start, columns, stop, group, GROUPS, CHANNELS, DEPTH)

    key_total = tl.zeros([WIDTH, DEPTH], tl.float32)
    value_total = tl.zeros([WIDTH, DEPTH], tl.float32)
    for span in range(first_span, span_stop):
        query_start, query_stop, _, _, shift = _span(spans, span)
        key_positions = start + shift + columns
        for head in range(group * (HEADS // GROUPS), (group + 1) * (HEADS // GROUPS)):
            for first in range(query_start, query_stop, HEIGHT):
                in_span = first + rows < query_stop
                per_query = tl.cast(head, tl.int64) * num_queries + first + rows
                queries = _load(query, first, rows, query_stop, head, HEADS, CHANNELS, DEPTH)
                grads = _load(output_grad, first, rows, query_stop, head, HEADS, CHANNELS, DEPTH)
                query_positions = tl.load(positions + first + rows, in_span, 0)
                is_seen = _is_seen(query_positions, in_span, key_positions, stop + shift, behind, ahead)
                scores, slope = _scores(
                    queries, keys, query_positions, key_positions, is_seen, scale, cap, bias, head, REACH
                )
                probs = tl.exp2(scores - tl.load(log_sums + per_query, in_span, 0.0)[:, None])
                weights = probs
                prob_grads = tl.dot(grads, tl.trans(values), input_precision="ieee")
                if places is not None:
                    streams = splitmix(tl.load(places + per_query, in_span, 0), seed)
                    survives = _survives(streams, start + shift, threshold, HEIGHT, WIDTH)
                    weights = tl.where(survives, probs, 0.0)
                    prob_grads = tl.where(survives, prob_grads * gain, 0.0)
                score_grads = probs * (prob_grads - tl.load(mean_grads + per_query, in_span, 0.0)[:, None]) * slope
                value_total = tl.dot(tl.trans(weights.to(grads.dtype)), grads, value_total, input_precision="ieee")
                key_total = tl.dot(tl.trans(score_grads.to(keys.dtype)), queries, key_total, input_precision="ieee")
    _store(key_grad, key_total * scale, start, columns, stop, group, GROUPS, CHANNELS, DEPTH)
    _store(value_grad, value_total * gain, start, columns, stop, group, GROUPS, CHANNELS, DEPTH)


@triton.jit
def _tile(tiles: tl.tensor) -> Any:
    line = tiles + 4 * tl.program_id(0)
    return tl.load(line), tl.load(line + 1), tl.load(line + 2), tl.load(line + 3)


@triton.jit
def _span(spans: tl.tensor, index: tl.tensor) -> Any:
    line = spans + 5 * index
    return tl.load(line), tl.load(line + 1), tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)


@triton.jit
def _key_order(WIDTH: tl.constexpr) -> Any:
    """Return the key in each column of a tile: 0, 4, 8, ..., then 1, 5, 9, ... and so on.

    Tensor cores give one thread the columns that are 8 apart, so this gives it all four keys of a dropout draw.
    """
    columns = tl.arange(0, WIDTH)
    return columns % (WIDTH // 4) * 4 + columns // (WIDTH // 4)


@triton.jit
def _load(
    tensor: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    stop: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> Any:
    """Load one head of the tokens `start + rows`, padded with zeros to `DEPTH` channels and beyond `stop`."""
    channels = tl.arange(0, DEPTH)[None, :]
    tensor += (tl.cast(start, tl.int64) * HEADS + head) * CHANNELS
    exists = (rows[:, None] < stop - start) & (channels < CHANNELS)
    return tl.load(tensor + (rows[:, None] * (HEADS * CHANNELS) + channels), exists, 0.0)


@triton.jit
def _store(
    tensor: tl.tensor,
    tile: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    stop: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    channels = tl.arange(0, DEPTH)[None, :]
    tensor += (tl.cast(start, tl.int64) * HEADS + head) * CHANNELS
    exists = (rows[:, None] < stop - start) & (channels < CHANNELS)
    tl.store(tensor + (rows[:, None] * (HEADS * CHANNELS) + channels), tile, exists)


@triton.jit
def _is_seen(
    query_positions: tl.tensor,
    in_span: tl.tensor,
    key_positions: tl.tensor,
    position_stop: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
) -> Any:
    """Return a tile's mask. Without a sign, one comparison tests both ends of the run of keys that a query sees."""
    firsts = query_positions - behind
    counts = tl.where(in_span, tl.maximum(tl.minimum(query_positions + ahead + 1, position_stop) - firsts, 0), 0)
    return (key_positions[None, :] - firsts[:, None]).to(tl.uint32) < counts[:, None].to(tl.uint32)


@triton.jit
def _scores(
    queries: tl.tensor,
    keys: tl.tensor,
    query_positions: tl.tensor,
    key_positions: tl.tensor,
    is_seen: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    bias: tl.tensor,
    head: tl.tensor,
    REACH: tl.constexpr,
) -> Any:
    """Return a tile's masked scores in base 2, and the derivative of the cap."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if cap is None:
        scores *= scale * LOG2_E
        slope = 1.0
    else:
        scores = _tanh(scores * (scale / cap))
        slope = 1 - scores * scores
        scores *= cap * LOG2_E
    if bias is not None:
        distances = tl.minimum(tl.maximum(key_positions[None, :] - query_positions[:, None], -REACH), REACH)
        scores += tl.load(bias + head * (2 * REACH + 1) + REACH + distances) * LOG2_E
    return tl.where(is_seen, scores, float("-inf")), slope


@triton.jit
def _tanh(x: tl.tensor) -> Any:
    """Compute tanh to fp32's precision. Near 0, where 1 - exp(-2x) cancels, it takes the [5/4] Padé approximant."""
    square = x * x
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    is_small = square < 0.5
    numerator = tl.where(is_small, x * (945 + square * (105 + square)), tl.where(x < 0, decay - 1, 1 - decay))
    return numerator / tl.where(is_small, 945 + square * (420 + square * 15), 1 + decay)


@triton.jit
def _survives(
    streams: tl.tensor, first_position: tl.tensor, threshold: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> Any:
    """Draw a tile's dropout mask, with its columns in `_key_order`."""
    counters = (first_position // 4 + tl.arange(0, WIDTH // 4))[None, None, :]
    draws = splitmix(counters, streams[:, None, None])
    skipped = tl.cast(first_position % 4 * 16, tl.uint64)
    if skipped != 0:  # The tile starts within a draw, as where context ranks cut a sample.
        draws = (draws >> skipped) | (splitmix(counters + 1, streams[:, None, None]) << (64 - skipped))
    return tl.reshape(is_kept(draws, tl.arange(0, 4)[None, :, None], threshold), [HEIGHT, WIDTH])
