"""The way of tokens to their experts and back. test_experts_parity.py has whole steps, at every layout."""

import gc
import os
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist

from isotron.nn.dispatch import through_experts
from isotron.nn.feed_forward import ExpertLayer, Experts
from isotron.nn.kernels import kernels_on
from isotron.parallel.cluster import RENDEZVOUS_FILE
from isotron.parallel.groups import Groups
from tests.support.ranks import run_cases
from tests.support.runs import bare_model, only_on_cpu

pytestmark = only_on_cpu

# For each rank, its tokens' choices. On two ranks, the second of these cases sends the second rank nothing.
CHOICES = {
    "uneven": (4, [[[0, 3], [3, 1], [1, 0], [3, 0], [0, 1]], [[3, 0], [1, 3]]]),
    "one rank idle": (4, [[[0, 1], [1, 0]], [[1, 0]]]),
    "an expert for each rank": (2, [[[1], [0], [1]], [[1]]]),
}


def both_ways(name, rank=None):
    """The output and the gradients, through the dispatch and from the definition. Expert e computes sin((e + 1) x)."""
    group = dist.group.WORLD if rank is None else Groups.alone().expert
    num_experts, by_rank = CHOICES[name]
    choices = torch.tensor(by_rank[group.rank() if rank is None else rank])
    generator = torch.Generator().manual_seed(group.rank())
    inputs = [torch.randn(len(choices), size, generator=generator).requires_grad_() for size in (3, choices.shape[1])]
    hidden, weights = inputs

    def run_experts(rows, weights, runs):
        assert runs.ends.tolist() == torch.tensor(runs.counts()).cumsum(0).tolist()
        own = torch.arange(num_experts).chunk(group.size())[group.rank()]
        experts = own.repeat_interleave(torch.tensor(runs.counts()))
        return ((experts[:, None] + 1) * rows).sin() * weights[:, None]

    with kernels_on(torch.device("cpu"), torch.float32):
        ours = through_experts(hidden, choices, weights, run_experts, num_experts, group)
        expected = (((choices[..., None] + 1) * hidden[:, None]).sin() * weights[..., None]).sum(1)
        return [(each.detach(), *torch.autograd.grad(each.square().sum(), inputs)) for each in (ours, expected)]


def on_a_rank(name):
    if not dist.is_initialized():
        store = dist.FileStore(os.environ[RENDEZVOUS_FILE])
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    return both_ways(name)


@pytest.mark.parametrize("name", CHOICES)
def test_a_token_gets_the_weighted_sum_of_its_experts(name):
    torch.testing.assert_close(*both_ways(name, rank=0))


def test_and_the_same_where_two_ranks_share_the_experts():
    results = run_cases(2, {name: partial(on_a_rank, name) for name in CHOICES})
    for name in CHOICES:
        for ours, expected in results[name]:
            torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("fails", [False, True])
def test_an_expert_layer_keeps_no_activation_once_its_forward_pass_has_ended(monkeypatch, fails):
    """After running out of memory, a step is taken again, and needs the memory of the pass that failed."""
    model = bare_model("gpt_sft", "model.num_layers=1", "model.num_moe_experts=4").train()
    (layer,) = (each for each in model._runtime.engine.chunks.modules() if isinstance(each, ExpertLayer))
    saved = []

    def remember(tensor):
        held = tensor.detach()  # Only the graph holds this object.
        saved.append(weakref.ref(held))
        return held

    def run_out_of_memory(*_):
        raise MemoryError

    if fails:
        monkeypatch.setattr(Experts, "_activated", run_out_of_memory)
    with (
        kernels_on(torch.device("cpu"), torch.float32),
        torch.autograd.graph.saved_tensors_hooks(remember, lambda held: held),
    ):
        try:
            layer(torch.ones(5, 1, layer.config.hidden_size, requires_grad=True).exp())
        except MemoryError:
            assert fails
    gc.collect()
    assert saved
    assert not any(each() is not None for each in saved)
