"""On the pretend GPU, a layer launches as much for many samples as for few."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import pytest
import torch
from lightning.pytorch import Callback

from isotron.configs.job import RECIPES
from isotron.nn import kernels
from isotron.parallel import mcore
from tests.support import pretend_kernels, pretend_triton
from tests.support.pretend_gpu import pretend_gpu
from tests.support.pretend_runs import BF16, GPU
from tests.support.pretend_triton import with_triton
from tests.support.runs import MANY_BRANCHES, bare_model, on_rows, only_on_cpu, write_jsonl

pytestmark = [with_triton, only_on_cpu]

TWO_MICRO_BATCHES = ["model.global_batch_size=5", "model.micro_batch_size=3"]
APART = "model.data.share_prefixes=false"


@dataclass
class Pass:
    """One layer's forward and backward pass over one micro-batch."""

    blocks: int
    launches: int = 0
    attention_calls: int = 0


class LayerWatcher(Callback):
    """Counts each operator on the device and each Triton launch in the last layer of each stack."""

    def __init__(self, record):
        self._record = record
        self.passes = {}

    def on_train_batch_start(self, trainer, model, *args):
        for name, stack in model._runtime.engine.chunks.named_modules():
            if isinstance(stack, mcore.TransformerBlock):
                passes = self.passes[name] = []
                stack.layers[-1].register_forward_pre_hook(partial(self._before, passes), with_kwargs=True)
                stack.layers[-1].register_forward_hook(partial(self._after, passes), with_kwargs=True)

    def _before(self, passes, layer, args, kwargs):
        passes.append(Pass(blocks=int((kwargs["attention_mask"][:, 1] > 0).sum())))
        self._count(passes[-1], -1)

    def _after(self, passes, layer, args, kwargs, outputs):
        own = passes[-1]
        self._count(own, 1)
        if not torch.is_grad_enabled():  # A first pass, or a reference model's.
            passes.pop()
            return
        outputs[0].register_hook(lambda _: self._count(own, -1))
        (args[0] if args else kwargs["hidden_states"]).register_hook(lambda _: self._count(own, 1))

    def _count(self, own, sign):
        launches = pretend_triton.launches
        own.launches += sign * (self._record.operators.total() + len(launches))
        tiled_calls = sum(each.kernel == "forward_kernel" for each in launches)
        own.attention_calls += sign * (len(pretend_kernels.calls) + tiled_calls)


def passes_of(recipe, *overrides):
    """Take a step. For each stack, return its passes from the fewest samples to the most."""
    stacks = ["model.encoder", "model.decoder"] if recipe.startswith("t5") else ["model"]
    job = [GPU, *(f"{stack}.num_layers=2" for stack in stacks), "trainer.max_steps=1", "trainer.limit_val_batches=0"]
    with pretend_gpu() as record:
        model = bare_model(recipe, *job, *overrides, callbacks=[watcher := LayerWatcher(record)])
        model.trainer.fit(model)
    assert len(watcher.passes) == len(stacks)
    return {name: sorted(passes, key=lambda each: each.blocks) for name, passes in watcher.passes.items()}


IN_FP32 = ("gpt_sft", "gpt_dpo", "bert_pretrain", "t5_sft", "neva_sft")  # Each network, and shared prefixes.


@pytest.mark.parametrize(("recipe", "precision"), [*product(RECIPES, ["bf16"]), *product(IN_FP32, ["32"])])
def test_no_default_recipe_loops_over_its_samples(recipe, precision):
    job = [f"trainer.precision={precision}", *TWO_MICRO_BATCHES]
    if recipe in ("gpt_sft", "gpt_kto") and precision == "bf16":
        job.append(APART)  # Only one of the micro-batches has a shared prefix, which takes another kernel.
    for name, (few, many) in passes_of(recipe, *job).items():
        assert few.blocks < many.blocks
        has_cross_attention = recipe.startswith("t5") and name.endswith("decoder")
        assert few.attention_calls == many.attention_calls == 1 + has_cross_attention
        assert few.launches == many.launches


def one_pass(count, *overrides):
    """The pass over a micro-batch of `count` samples that start alike."""
    rows = on_rows(write_jsonl("rows.jsonl", MANY_BRANCHES[:count]), count)
    ((own,),) = passes_of("gpt_sft", BF16, *rows, f"model.micro_batch_size={count}", *overrides).values()
    assert own.blocks == count
    return own


@pytest.mark.parametrize(
    "settings",
    [
        ["model.data.share_prefixes=true"],
        [APART, "model.attn_logit_softcapping=50"],
        [APART, "model.kv_channels=512", "model.num_attention_heads=1"],
        [APART, "model.num_moe_experts=4"],
    ],
    ids=["branches", "cap", "wide heads", "experts"],
)
def test_twenty_samples_launch_no_more_than_two(settings):
    few, many = one_pass(2, *settings), one_pass(20, *settings)
    assert (many.attention_calls, many.launches) == (1, few.launches)


def test_a_loop_over_samples_is_caught(monkeypatch):
    monkeypatch.setitem(vars(kernels.tiled_attention), "fused", kernels.tiled_attention.plain)
    ((few, many),) = passes_of("bert_pretrain", BF16, *TWO_MICRO_BATCHES).values()
    assert many.launches > few.launches
