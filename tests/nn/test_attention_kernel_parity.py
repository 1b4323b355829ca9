"""Our attention kernel, and the plain code that stands in for it, against attention from its definition in fp64.

The kernel runs in Triton's interpreter or, under `make test-gpu`, on CUDA.
"""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.splitter import Splitter
from isotron.data.samples import next_token_sample
from isotron.nn import kernels
from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.masks import causal_mask
from isotron.nn.attention.scoring import Scoring
from isotron.nn.attention.tiling import Tiling
from tests.support import reference
from tests.support.attention import CASES, DEVICE, PACKED, UNSEEN_KEYS, Case, errors, results, through
from tests.support.pretend_gpu import pretend_gpu
from tests.support.pretend_triton import interpreter, stand_ins, with_triton
from tests.support.runs import only_on_cpu


@pytest.fixture(autouse=True)
def _with_no_luck_in_memory():
    """An element that the kernels do not write is NaN."""
    with (
        interpreter(),
        patch.object(torch, "empty_like", lambda each: torch.full_like(each, torch.nan, dtype=torch.float32).to(each)),
    ):
        yield


@pytest.mark.parametrize("way", ["plain", pytest.param("fused", marks=with_triton)])
@pytest.mark.parametrize("name", CASES)
def test_the_output_and_every_gradient_are_exact_in_fp32(name, way):
    found = errors(getattr(kernels.tiled_attention, way), CASES[name])
    assert all(error <= reference.TOLERANCE for error in found.values()), found


@with_triton
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["dropout", "everything, both ways", "shared prefixes", "512 channels"])
def test_half_precision_is_within_two_units_in_the_last_place(name, dtype):
    found = errors(kernels.tiled_attention.fused, CASES[name], dtype)
    assert all(error <= 2 * torch.finfo(dtype).eps for error in found.values()), found


@only_on_cpu
@pytest.mark.parametrize("way", ["plain", pytest.param("fused", marks=with_triton)])
def test_large_scores_are_not_rounded_before_the_softmax_on_a_gpu(way):
    """Scores of about 30 are 0.125 apart in bf16, which would move their probabilities by several percent."""
    case = Case(PACKED, 143, scale=3.0, cap=100.0)
    with pretend_gpu():
        stand_ins.clear()
        found = errors(getattr(kernels.tiled_attention, way), case, torch.bfloat16, torch.device("cuda", 0))
    assert found["output"] <= torch.finfo(torch.bfloat16).eps


@with_triton
@only_on_cpu
@pytest.mark.parametrize("channels", [128, 256, 512])
def test_hoppers_larger_tiles_are_as_accurate(channels):
    length = 150 if channels < 512 else 40
    features = {"dropout", "sinks"}
    case = Case([[0, length, 0, length], [0, 3, length, length + 3]], length + 3, channels=channels, features=features)
    with pretend_gpu(capability=(9, 0)):
        stand_ins.clear()
        found = errors(kernels.tiled_attention.fused, case, torch.bfloat16, torch.device("cuda", 0))
    assert all(error <= 2 * torch.finfo(torch.bfloat16).eps for error in found.values()), found


@with_triton
def test_keys_that_no_query_sees_get_a_gradient_of_zero():
    case = Case(UNSEEN_KEYS, 150, window=30)
    ours = results(through(kernels.tiled_attention.fused), case, torch.float32, torch.float32, DEVICE)
    seen = {keys[i] for keys, own in case.keys_of_queries() for i in range(len(keys)) if case.sees(i - own)}
    for name in ("key", "value"):
        assert set(ours[name][0].flatten(1).any(1).nonzero()[:, 0].tolist()) == seen


@with_triton
def test_a_row_of_keys_that_the_table_does_not_name_gets_a_gradient_of_zero():
    query, key, value = (torch.randn(rows, 5, 1, 16, device=DEVICE, requires_grad=True) for rows in (1, 2, 2))
    blocks = Blocks.of(torch.tensor([[0, 5, 0, 5]]), 5, True, None, DEVICE)
    kernels.tiled_attention.fused(query, key, value, blocks, Scoring()).sum().backward()
    assert [each.grad.flatten(1).any(1).tolist() for each in (key, value)] == [[True, False]] * 2


@with_triton
def test_it_keeps_its_inputs_its_output_and_a_number_for_each_query_and_head():
    case = CASES["shared prefixes"]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        inputs = {name: each.to(DEVICE).requires_grad_() for name, each in case.inputs(torch.float32).items()}
        output = inputs.pop("output")
        through(kernels.tiled_attention.fused)(case, **inputs)
    assert sum(kept) == sum(map(torch.numel, inputs.values())) + output.numel() + output.numel() // case.channels


def pairs_in(tiling, tiles, axis):
    """Each query and key that the kernels would attend with, as often as they would."""
    positions = tiling.positions.tolist()
    for start, stop, first, last in tiles.bounds.tolist():
        for *ranges, shift in tiles.spans[first:last].tolist():
            assert start <= ranges[2 * axis] < ranges[2 * axis + 1] <= stop
            for query in range(*ranges[:2]):
                distances = ((key, key + shift - positions[query]) for key in range(*ranges[2:]))
                yield from ((query, key) for key, distance in distances if -tiling.behind <= distance <= tiling.ahead)


def forest_of(all_ids, context=(0, 1)):
    samples = [next_token_sample("", np.array(ids), np.ones(len(ids), bool)) for ids in all_ids]
    splitter = Splitter(micro_batch_size=len(samples), packed=True, context_rank=context[0], context_size=context[1])
    return splitter.collate(GlobalBatch.weighted(samples, "per_sample", 1), range(len(samples)), True).rows


@given(
    st.lists(st.lists(st.integers(1, 2), min_size=2, max_size=14), min_size=1, max_size=8),
    st.sampled_from([None, 1, 6]),
    st.sampled_from([(0, 1), (0, 2), (1, 2)]),
    st.sampled_from([(1, 1), (3, 4), (8, 2)]),
)
def test_the_tiles_of_any_forest_cover_each_query_and_key_once(all_ids, window, context, shape):
    rows = forest_of(all_ids, context)
    case = Case(causal_mask(rows).tolist(), rows.segments.shape[1], window=window)
    queries = enumerate(case.keys_of_queries())
    expected = [(query, key) for query, (keys, own) in queries for i, key in enumerate(keys) if case.sees(i - own)]
    tiling = Tiling(
        Blocks.of(causal_mask(rows), case.row_length, True, window, torch.device("cpu")), case.row_length, *shape
    )
    for axis, (tiles, count) in enumerate(
        [(tiling.query_tiles, len(rows.columns)), (tiling.key_tiles, case.row_length)]
    ):
        assert sorted(pairs_in(tiling, tiles, axis)) == sorted(expected)
        tokens = [token for start, stop, *_ in tiles.bounds.tolist() for token in range(start, stop)]
        assert sorted(tokens) == list(range(count))
        assert tiles.bounds[:, :2].diff().max() <= shape[axis]


@pytest.mark.parametrize(("window", "steps"), [(None, 64 * 65 // 2), (128, 3 * 64 - 3)])
def test_tiles_that_causality_or_a_window_hides_are_skipped(window, steps):
    tiling = Tiling(
        Blocks.of(torch.tensor([[0, 4096, 0, 4096]]), 4096, True, window, torch.device("cpu")), 4096, 64, 64
    )
    assert (tiling.query_tiles.spans[:, 2:4].diff() / 64).ceil().sum() == steps
    assert (tiling.key_tiles.spans[:, :2].diff() / 64).ceil().sum() == steps


def test_many_short_branches_read_their_prefix_together():
    rows = forest_of([[1] * 640 + [branch, 0, 0] for branch in range(2, 130)])
    length = rows.tokens.numel()
    tiling = Tiling(Blocks.of(causal_mask(rows), length, True, None, torch.device("cpu")), length, 64, 64)
    assert len(tiling.query_tiles.bounds) == (640 + 128 * 2) // 64
