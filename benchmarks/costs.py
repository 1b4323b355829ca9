"""What should cost nothing extra: more tokens in the output layer, more samples in a pack, and `per_sample`."""

from collections.abc import Callable
from functools import partial
from statistics import median
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.harness import Setup, device, now, peak_memory, print_table, run_alone, with_spread
from benchmarks.ours import open_model
from isotron.data.batches import GlobalBatch
from isotron.data.micro_batches import unweighted_batch
from isotron.data.samples import Sample
from isotron.engine import mcore
from isotron.engine.adapter import megatron_on
from isotron.engine.attention import CoreAttention, causal_mask
from isotron.engine.groups import Groups
from isotron.engine.output_layer import score
from isotron.losses import CrossEntropy

VOCABULARY, HIDDEN, HEADS, GROUPS = 49152, 576, 9, 3  # SmolLM2-135M's.


def report(setup: Setup) -> None:
    rows = []
    for count in (512, 5120):
        growth = [run_alone("costs.output_layer", positions=count)["MiB"] for _ in range(setup.rounds)]
        whole = f"its logits would take {count * VOCABULARY * 4 / 2**20:,.0f}"
        rows.append([f"MiB for the output layer at {count:,} positions; {whole}", with_spread(growth)])
    for function, what, form in (
        ("packed_attention", "time for attention over 32 packed samples, against 4; a square would give 64", ".1f"),
        ("reductions", "time for a tiny model's step with `per_sample`, against `per_token`", ".3f"),
    ):
        rows.append([what, with_spread([run_alone(f"costs.{function}")["ratio"] for _ in range(setup.rounds)], form)])
    print_table("Costs, forward and backward", ["", "measured"], rows)


def output_layer(positions: int) -> dict[str, float]:
    """Beyond its weight and that weight's gradient buffer, but with the gradient of its input."""
    weight = torch.randn(VOCABULARY, HIDDEN, device=device(), requires_grad=True)
    weight.main_grad, hidden = torch.ones_like(weight), torch.randn(positions, HIDDEN, device=device()).div_(HIDDEN)
    targets, before = SimpleNamespace(labels=torch.randint(VOCABULARY, [positions], device=device())), peak_memory()
    with megatron_on(hidden.device):
        score(hidden.requires_grad_(), targets, weight, VOCABULARY, Groups.alone().tensor).values.sum().backward()
    return {"MiB": (peak_memory() - before) * 1024}


def packed_attention() -> dict[str, float]:
    config = SimpleNamespace(window_size=None, attention_dropout=0.0)
    groups, dtype = Groups.alone().for_megatron(), torch.bfloat16 if device() == "cuda" else torch.float32
    attention = CoreAttention(
        config, softmax_scale=None, pg_collection=groups, attn_mask_type=mcore.AttnMaskType.causal
    )

    def attend(count: int) -> Callable[[], object]:
        rows = unweighted_batch([Sample(origin="", tokens=np.zeros(256, int), labels={})] * count, packed=True).rows
        shapes = [(256 * count, 1, heads, HIDDEN // HEADS) for heads in (HEADS, GROUPS, GROUPS)]
        inputs = [torch.randn(shape, dtype=dtype, device=device(), requires_grad=True) for shape in shapes]
        return lambda: torch.autograd.grad(attention(*inputs, causal_mask(rows)).sum(), inputs)

    return _ratio(attend(32), attend(4), 10)


def reductions() -> dict[str, float]:
    """On a tiny model, the loss is the largest share of a step that it can be."""
    model = open_model("gpt_sft", ["trainer.max_steps=1", "trainer.limit_val_batches=0"])
    model.trainer.fit(model)
    samples = model._feed.training.batch(0).samples

    def step(reduction: str) -> None:
        model._engine.forward_backward(GlobalBatch.weigh(samples, reduction, 4), CrossEntropy(), {}, 0)

    return _ratio(partial(step, "per_sample"), partial(step, "per_token"), 100)


def _ratio(first: Callable[[], object], second: Callable[[], object], repeats: int) -> dict[str, float]:
    ratios = []
    for _ in range(repeats):
        start, _, middle, _, end = now(), first(), now(), second(), now()
        ratios.append((middle - start) / (end - middle))
    return {"ratio": median(ratios)}
