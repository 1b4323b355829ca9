"""Bidirectional attention with a window or a relative bias, against its definition, on any rank's part of any rows."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.splitter import Splitter
from isotron.data.samples import FILLER, Sample
from isotron.nn.attention import plain
from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.masks import located_mask
from isotron.nn.attention.scoring import Bias, Scoring
from tests.nn.test_cuda_kernels_parity import assert_same_function, random
from tests.support.runs import only_on_cpu

pytestmark = only_on_cpu

CPU = torch.device("cpu")
REACH = 5
WAYS = {
    "library": lambda *heads, blocks, bias: plain.plain_attention(*heads, blocks, 0.0, None, bias),
    "matmuls": lambda *heads, blocks, bias: plain.attention_with_matmuls(*heads, blocks, Scoring(bias=bias)),
}


@pytest.mark.parametrize("way", WAYS)
@given(
    lengths=st.lists(st.integers(2, 40), min_size=1, max_size=3),  # One key alone would leave no gradient.
    features=st.sampled_from([(2, False), (4, False), (12, False), (None, True), (4, True)]),
    packed=st.booleans(),
    context=st.sampled_from([(0, 1), (0, 2), (1, 2)]),
    most_scores=st.sampled_from([0, plain.MAX_SAVED_SCORES]),
)
def test_each_query_sees_its_neighbours_at_their_distances(way, lengths, features, packed, context, most_scores):
    window, has_bias = features
    samples = [Sample(origin="", tokens=np.zeros(length, int), labels={}) for length in lengths]
    splitter = Splitter(micro_batch_size=3, packed=packed, context_rank=context[0], context_size=context[1])
    rows = splitter.split(GlobalBatch(samples, {}))[0].rows
    count, length = rows.segments.shape
    own = rows.segments[:, rows.columns]
    distance = torch.arange(length) - rows.columns[:, None]
    sees = (own[:, :, None] == rows.segments[:, None]) & (distance.abs() < (window or length))
    is_real = (own != FILLER)[:, :, None, None]
    blocks = Blocks.of(located_mask(rows), length, False, window, CPU)

    def exact(query, key, value, table=None):
        bias = 0.0 if table is None else table[:, distance.clamp(-REACH, REACH) + REACH]
        added = torch.where(sees[:, None], bias, -torch.inf).double()
        heads_first = (each.transpose(1, 2) for each in (query, key, value))
        return functional.scaled_dot_product_attention(*heads_first, added).transpose(1, 2) * is_real

    def ours(query, key, value, table=None):
        bias = None if table is None else Bias(lambda: table)
        return WAYS[way](query, key, value, blocks=blocks, bias=bias) * is_real

    inputs = [
        random(count, len(rows.columns), 2, 6),
        random(count, length, 2, 6).flip(2),
        random(count, length, 2, 6).flip(3),
    ]
    inputs += [random(2, 2 * REACH + 1)] * has_bias
    with patch.object(plain, "MAX_SAVED_SCORES", most_scores):
        assert_same_function(ours, exact, *inputs)


@pytest.mark.parametrize("way", WAYS)
def test_a_window_needs_no_tensor_that_grows_with_the_square_of_the_length(way):
    length, window = 2048, 33
    heads = [random(1, length, 1, 4).requires_grad_() for _ in range(3)]
    blocks = Blocks.of(torch.tensor([[0, length, 0, length, 0]]), length, False, window, CPU)
    with torch.profiler.profile(profile_memory=True) as profile:
        WAYS[way](*heads, blocks=blocks, bias=None).sum().backward()
    largest = max(event.cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 8 * window * length * torch.float32.itemsize
