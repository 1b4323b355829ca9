"""Each fused kernel against a reference in fp64: in Triton's interpreter or, under `make test-gpu`, on CUDA."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.splitter import Splitter
from isotron.data.samples import FILLER, Sample
from isotron.nn import kernels
from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.masks import bidirectional_mask, causal_mask
from tests.support import dropout, reference
from tests.support.pretend_gpu import pretend_gpu
from tests.support.pretend_triton import interpreter, with_triton
from tests.support.runs import ON_GPU, only_on_cpu

DEVICE = "cuda" if ON_GPU else "cpu"
both_ways = pytest.mark.parametrize("way", ["plain", pytest.param("fused", marks=with_triton)])


@pytest.fixture(autouse=True)
def _in_the_interpreter():
    with interpreter():
        yield


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def assert_close(ours, exact):
    """The inputs are large on purpose, so the tolerance follows the size of the result."""
    assert ours.shape == exact.shape
    assert (ours - exact).abs().max() <= reference.TOLERANCE * exact.abs().max()


def assert_same_function(ours, exact, *inputs):
    narrow, wide = (
        [each.to(dtype, copy=True).requires_grad_() for each in inputs] for dtype in (torch.float32, torch.float64)
    )
    output, expected = ours(*narrow), exact(*wide)
    assert_close(output, expected)
    output_grad = random(*output.shape).to(output.device)
    grads = torch.autograd.grad(output, narrow, output_grad), torch.autograd.grad(expected, wide, output_grad.double())
    for grad, expected_grad in zip(*grads, strict=True):
        assert_close(grad, expected_grad)


@both_ways
@pytest.mark.parametrize(("channels", "turned"), [(8, 8), (80, 20), (256, 256), (6, 2)])
def test_rope_multiplies_pairs_as_complex_numbers(way, channels, turned):
    angles = 100 * random(70, 2, 1, turned // 2)

    def exact(heads):
        first, second, rest = heads[..., 1:].split([turned // 2, turned // 2, channels - turned], -1)
        pairs = torch.complex(first, second) * torch.polar(torch.ones_like(angles.double()), angles.double())
        return torch.cat([pairs.real, pairs.imag, rest], -1)

    def ours(heads):  # A slice, as keys are.
        return getattr(kernels.rotate, way)(heads[..., 1:], torch.cat([angles, angles], -1))

    assert_same_function(ours, exact, random(70, 2, 3, 1 + channels))


@both_ways
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (50, 48), (3, 2100)])
def test_swiglu(way, rows, width):
    def exact(both):
        return functional.silu(both[..., :width]) * both[..., width:]

    assert_same_function(getattr(kernels.swiglu, way), exact, 8 * random(rows, 2, 2 * width))


@both_ways
@pytest.mark.parametrize(("seed", "first", "width"), [(0, 0, 1), (7, 6, 300), (2**63 - 1, 1, 9)])
def test_dropout_follows_splitmix64(way, seed, first, width):
    places = [0, 1, 5 << 32, (127 << 54) + 3]
    values = random(len(places), width)
    factors = torch.tensor([dropout.factors(seed, place, first + width, 0.3)[first:] for place in places])
    ours = getattr(kernels.dropout, way)(values, torch.tensor(places, device=DEVICE), seed, first, 0.3)
    torch.testing.assert_close(ours, values * factors.to(DEVICE))


@both_ways
@pytest.mark.parametrize(("rows", "terms", "width"), [(0, 1, 8), (70, 1, 33), (9, 3, 2100)])
def test_rows_are_gathered_and_added_up(way, rows, terms, width):
    values = random(11, width)
    index = torch.arange(rows * terms, device=DEVICE).view(rows, terms) * 7 % 11
    torch.testing.assert_close(getattr(kernels.sum_rows, way)(values, index), values[index].sum(1))


@both_ways
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (19, 259), (3, 5000)])
def test_a_tile_gives_cross_entropy_and_its_gradient(way, rows, width):
    logits, loss_grad = 30 * random(rows, width) - 500, random(rows)
    labels = torch.arange(rows, device=DEVICE) * 2477 % width
    wide = logits.double().requires_grad_()
    losses = functional.cross_entropy(wide, labels, reduction="none")
    statistics = getattr(kernels.tile_statistics, way)(logits.clone(), labels)
    of_label, highest, mass = statistics.T
    assert_close(mass.log() + (highest - of_label), losses)
    grad = getattr(kernels.tile_gradient, way)(logits.clone(), labels, statistics, loss_grad)
    assert_close(grad, torch.autograd.grad(losses, wide, loss_grad.double())[0])
    for elsewhere in (labels - width, labels + width):
        assert not getattr(kernels.tile_statistics, way)(logits.clone(), elsewhere)[:, 0].any()


@only_on_cpu
@given(
    st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=2), min_size=1, max_size=3),
    st.sampled_from([(False, None), (True, None), (True, 1), (True, 3)]),
    st.booleans(),
    st.sampled_from([(0, 1), (0, 2), (1, 2)]),
)
def test_each_query_sees_its_own_segment_and_nothing_else(segment_lengths, reach, packed, context):
    is_causal, window = reach
    segments = [np.repeat(np.arange(len(lengths)), lengths) for lengths in segment_lengths]
    samples = [Sample(origin="", tokens=np.zeros_like(each), labels={}, segments=each) for each in segments]
    splitter = Splitter(micro_batch_size=3, packed=packed, context_rank=context[0], context_size=context[1])
    rows = splitter.split(GlobalBatch(samples, {}))[0].rows
    mask, (count, length) = causal_mask(rows) if is_causal else bidirectional_mask(rows, rows), rows.segments.shape
    own = rows.segments[:, rows.columns]
    distance = rows.columns[:, None] - torch.arange(length)
    sees = own[:, :, None] == rows.segments[:, None]
    if is_causal:
        sees &= (distance >= 0) & (distance < (window or length))
    is_real = (own != FILLER)[:, :, None, None]

    def exact(query, key, value):
        heads_first = (each.transpose(1, 2) for each in (query, key, value))
        output = functional.scaled_dot_product_attention(*heads_first, sees[:, None], enable_gqa=True)
        return output.transpose(1, 2) * is_real

    inputs = random(count, len(rows.columns), 4, 6), random(count, length, 2, 6), random(count, length, 2, 6).flip(3)
    blocks = Blocks.of(mask, length, is_causal, window, torch.device("cpu"))
    for attend in (kernels.attention.plain, kernels.attention.fused):
        with pretend_gpu(fp32_flash=True):
            ours, expected = attend(*inputs, blocks, 0.0, None) * is_real, exact(*(each.double() for each in inputs))
        assert_close(ours, expected)
