"""Dropout's masks: their rate, their independence, and that no split changes them.

test_layouts.py compares GPT with transformers under the same masks, at every layout.
"""

from functools import partial
from itertools import combinations
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from isotron.nn import cpu_kernels, kernels
from isotron.nn.attention import plain as in_products
from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.scoring import Bias, Scoring
from isotron.nn.dropout import Mask
from isotron.nn.kernels import kernels_on
from isotron.training.callbacks.probe import relative_error
from tests.support import dropout, reference
from tests.support.ranks import CP2, PP2, RECOMPUTE, SP, TP2, run_cases
from tests.support.runs import UNEVEN_ROWS, bare_model, on_rows, take_steps, write_jsonl
from tests.support.tasks import TASKS

HIDDEN_AND_ATTENTION = ["model.hidden_dropout=0.2", "model.attention_dropout=0.2"]
# With a low alpha, because larger updates would saturate T5's unscaled softmax, which then magnifies rounding.
LORA = ["model.peft.peft_scheme=lora", "model.peft.lora_tuning={target_modules:[all],row_init_method:normal,alpha:2}"]
ADAPTERS = [*LORA, "model.peft.lora_tuning.adapter_dropout=0.3"]
JOBS = {
    "bert": ("bert", HIDDEN_AND_ATTENTION),
    "neva": ("neva", HIDDEN_AND_ATTENTION),
    "gpt adapters": ("gpt", ADAPTERS),
    "t5 adapters": ("flan-t5", HIDDEN_AND_ATTENTION + ADAPTERS),
}
ON_ONE_RANK = {
    "padded": ["model.data.packed_sequence=false", "model.micro_batch_size=3"],
    "by tokens, recomputed": ["model.micro_batch_tokens=150", "model.activations_checkpoint_granularity=selective"],
}
ON_TWO_RANKS = {"DP2": [], "TP2 SP": [TP2, SP], "PP2 recomputed": [PP2, RECOMPUTE], "CP2": [CP2]}
# Every job runs padded or by tokens, and at each layout that moves its own sites. Data ranks move none.
SPLITS = [
    *(("bert", split) for split in ("padded", "TP2 SP", "PP2 recomputed", "CP2")),
    *(("neva", split) for split in ("by tokens, recomputed", "DP2", "TP2 SP", "CP2")),
    *(("gpt adapters", split) for split in ("padded", "TP2 SP", "PP2 recomputed", "CP2")),
    *(("t5 adapters", split) for split in ("padded", "by tokens, recomputed", "TP2 SP", "PP2 recomputed")),
]


def first_step(recipe, *overrides):
    return take_steps(recipe, *overrides)[0]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    tasks = {job: TASKS[kind](tmp_path_factory.mktemp(kind)) for job, (kind, _) in JOBS.items()}
    return {job: partial(first_step, task.recipe, *task.overrides, *JOBS[job][1]) for job, task in tasks.items()}


@pytest.fixture(scope="module")
def one_at_a_time(jobs):
    return {job: step("model.micro_batch_size=1") for job, step in jobs.items()}


@pytest.fixture(scope="module")
def on_two_ranks(jobs):
    chosen = [(job, split) for job, split in SPLITS if split in ON_TWO_RANKS]
    cases = {
        (job, split): partial(jobs[job], "model.micro_batch_size=2", *ON_TWO_RANKS[split]) for job, split in chosen
    }
    return run_cases(2, cases)


@pytest.mark.parametrize(("job", "split"), SPLITS)
def test_no_split_changes_a_step(request, jobs, one_at_a_time, job, split):
    if split in ON_ONE_RANK:
        step = jobs[job](*ON_ONE_RANK[split])
    else:
        step = request.getfixturevalue("on_two_ranks")[job, split][0]
    reference.Expected(one_at_a_time[job].loss, one_at_a_time[job].gradient).check(step)


@pytest.mark.parametrize("job", ["bert", "gpt adapters"])
def test_those_steps_did_have_dropout(jobs, one_at_a_time, job):
    key = "peft.lora_tuning.adapter_dropout" if "adapters" in job else "attention_dropout"
    assert relative_error(jobs[job](f"model.{key}=0").gradient, one_at_a_time[job].gradient) > 0.05


@given(st.integers(0, 2**63 - 1), st.integers(0, 2**63 - 1), st.integers(0, 9), st.integers(1, 9))
def test_any_run_of_channels_follows_splitmix64(seed, place, first, count):
    ours = cpu_kernels.dropout(torch.ones(1, count), torch.tensor([place]), seed, first, 0.4)
    assert ours[0].tolist() == pytest.approx(dropout.factors(seed, place, first + count, 0.4)[first:])


@pytest.mark.parametrize("prob", [0.01, 0.1, 0.5, 0.9])
def test_it_drops_its_share_and_keeps_the_mean(prob):
    values = cpu_kernels.dropout(torch.ones(4096, 256), torch.arange(4096), 7, 0, prob)
    assert values.unique().tolist() == pytest.approx([0, 1 / (1 - prob)], rel=1e-4)
    four_sigma = 4 * (prob * (1 - prob) / 2**18) ** 0.5
    for quarter in values.view(-1, 4).T:  # Each takes its own 16 bits of a draw.
        assert (quarter == 0).double().mean() == pytest.approx(prob, abs=four_sigma)


def test_masks_are_independent_across_samples_steps_layers_heads_tokens_and_channels(tmp_path):
    """The masks of real steps, on two samples that are the same."""
    drawn = []

    def recorded(values, *arguments):
        drawn.append(cpu_kernels.dropout(torch.ones_like(values), *arguments) > 0)
        return cpu_kernels.dropout(values, *arguments)

    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input": "a" * 100, "output": "b" * 28}] * 2)
    settings = [
        "model.hidden_dropout=0.5",
        "model.attention_dropout=0.5",
        "model.num_layers=2",
        "model.hidden_size=128",
        "model.data.answer_only_loss=false",  # So that the last layer draws for every token too.
    ]
    with patch.object(kernels, "dropout", recorded):
        take_steps("gpt_sft", *on_rows(rows, 2), *settings, "model.micro_batch_size=1", steps=2)
    sites = 1 + 2 * 3
    forward = [mask for start in range(0, len(drawn), 2 * sites) for mask in drawn[start : start + sites]]
    assert len(forward) == 2 * 2 * sites
    masks = torch.cat([mask.reshape(-1, 128, 128) for mask in forward]).double() * 2 - 1

    five_sigma = 5 / 128
    assert max(abs((one * other).mean()) for one, other in combinations(masks, 2)) < five_sigma
    for axis in (1, 2):
        for distance in (1, 2, 3, 4, 8, 64):
            assert abs((masks * masks.roll(distance, axis)).mean()) < five_sigma * (2 / len(masks)) ** 0.5


def attend(length, is_causal=True, window=None, has_bias=False):
    """The output and the gradients of one block, and the numbers that were kept for the backward pass."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, length, 4, 8), (1, length, 2, 8), (1, length, 2, 8), (4, 2 * 20 + 1)][: 3 + has_bias]
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_() for shape in shapes]
    blocks = Blocks.of(torch.tensor([[0, length, 0, length]]), length, is_causal, window, torch.device("cpu"))
    mask = Mask(torch.arange(4 * length).view(4, -1), 5, 0.3)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        bias = Bias(lambda: inputs[3]) if has_bias else None
        output = in_products.attention_with_matmuls(*inputs[:3], blocks, Scoring(bias=bias, dropout=mask))
    return (output, *torch.autograd.grad(output.square().sum(), inputs)), sum(kept.values())


@pytest.mark.parametrize("kind", [(True, None, False), (True, 7, False), (True, None, True), (False, None, True)])
def test_a_long_block_in_tiles_equals_the_whole(kind):
    whole, _ = attend(53, *kind)
    with patch.multiple(in_products, MAX_SAVED_SCORES=0, TILE_SCORES={"cpu": 1, "cuda": 1}):
        torch.testing.assert_close(attend(53, *kind)[0], whole)


def test_what_attention_keeps_grows_with_the_length_and_not_with_its_square():
    assert attend(1200)[1] == 2 * attend(600)[1]


def test_two_calls_of_a_model_in_training_keep_their_own_masks_under_recompute(tmp_path):
    def gradient(*layout):
        rows = on_rows(write_jsonl(tmp_path / "rows.jsonl", UNEVEN_ROWS))
        model = bare_model("gpt_sft", *rows, *HIDDEN_AND_ATTENTION, *layout).train()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            first, second = (model(torch.tensor([[1, 2, 3, 4]])) for _ in range(2))
        assert not torch.equal(first, second)
        with kernels_on(first.device, first.dtype):
            (first.square().sum() + second.sum()).backward()
        return {name: each.grad for name, each in model.named_parameters()}

    assert relative_error(gradient(RECOMPUTE), gradient()) < reference.TOLERANCE
