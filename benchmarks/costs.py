"""Measures what should cost nothing extra: more tokens in the output layer, more samples in a pack, and the like."""

from collections.abc import Callable
from functools import partial
from statistics import median
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.harness import Setup, device, now, peak_memory, print_table, run_alone, with_spread
from benchmarks.ours import open_model
from benchmarks.workload import GLOBAL_BATCH
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.grouping import Grouper
from isotron.data.batching.splitter import unweighted_batch
from isotron.data.samples import Sample
from isotron.losses import CrossEntropy
from isotron.nn.attention.core import CoreAttention
from isotron.nn.attention.masks import causal_mask
from isotron.nn.output_layer import OutputLayer
from isotron.parallel import mcore
from isotron.parallel.groups import Groups
from isotron.parallel.patches import megatron_on

# SmolLM2-135M's.
VOCABULARY = 49152
HIDDEN = 576
HEADS = 9
GROUPS = 3


def report(setup: Setup) -> None:
    rows = []
    for count in (512, 5120):
        growth = [run_alone("costs.output_layer", positions=count)["MiB"] for _ in range(setup.rounds)]
        whole = f"its logits would take {count * VOCABULARY * 4 / 2**20:,.0f}"
        rows.append([f"MiB for the output layer at {count:,} positions; {whole}", with_spread(growth)])
    for prob in (0.0, 0.1):
        peaks = [run_alone("costs.long_samples", attention_dropout=prob)["peak"] for _ in range(setup.rounds)]
        rows.append([f"peak GiB for two samples of 10,000 tokens, attention dropout {prob}", with_spread(peaks, ".2f")])
    search = [run_alone("costs.prefix_search", data=setup.data, model=setup.gpt)["ms"] for _ in range(setup.rounds)]
    rows.append([f"ms to look for prefixes in a batch of {GLOBAL_BATCH} that has none", with_spread(search, ".2f")])
    for function, what, form in (
        ("packed_attention", "time for attention over 32 packed samples, against 4; a square would give 64", ".1f"),
        ("reductions", "time for a tiny model's step with `per_sample`, against `per_token`", ".3f"),
    ):
        rows.append([what, with_spread([run_alone(f"costs.{function}")["ratio"] for _ in range(setup.rounds)], form)])
    print_table("Costs, forward and backward", ["", "measured"], rows)


def output_layer(positions: int) -> dict[str, float]:
    """Measure the output layer's memory, including its input's gradient but not its weight or gradient buffer."""
    weight = torch.randn(VOCABULARY, HIDDEN, device=device(), requires_grad=True)
    weight.main_grad = torch.ones_like(weight)
    hidden = torch.randn(positions, HIDDEN, device=device()).div_(HIDDEN)
    targets = SimpleNamespace(labels=torch.randint(VOCABULARY, [positions], device=device()))
    before = peak_memory()
    with megatron_on(hidden.device):
        layer = OutputLayer(weight, VOCABULARY, Groups.alone().tensor)
        layer.score(hidden.requires_grad_(), targets).values.sum().backward()
    return {"MiB": (peak_memory() - before) * 1024}


def long_samples(attention_dropout: float) -> None:
    """Measure one step of a tiny model on long samples."""
    job = ["model.data.seq_length=10000", "model.global_batch_size=2", "model.num_layers=2", "model.hidden_dropout=0"]
    job += [f"model.attention_dropout={attention_dropout}", "trainer.max_steps=1", "trainer.limit_val_batches=0"]
    model = open_model("gpt_pretrain", job)
    model.trainer.fit(model)


def prefix_search(data: str, model: str) -> dict[str, float]:
    job = [f"model.tokenizer.type='{model}'", f"model.data.train_ds.file_names='{data}'"]
    loader = open_model("gpt_sft", [*job, f"model.global_batch_size={GLOBAL_BATCH}"])._runtime.data.training
    grouper = Grouper(micro_batch_size=4, packed=True, share_prefixes="auto")
    times = []
    for batch in map(loader.batch, range(len(loader))):
        start = now()
        grouper.group(batch)
        times.append(now() - start)
    return {"ms": 1000 * median(times)}


def packed_attention() -> dict[str, float]:
    config = SimpleNamespace(window_size=None, attention_dropout=0.0)
    _trust_kernels()
    groups = Groups.alone().for_megatron()
    dtype = torch.bfloat16 if device() == "cuda" else torch.float32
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
    """Time the loss reductions on a tiny model, where the loss takes the largest share of a step."""
    model = open_model("gpt_sft", ["trainer.max_steps=1", "trainer.limit_val_batches=0"])
    model.trainer.fit(model)
    samples = model._runtime.data.training.batch(0).samples

    def step(reduction: str) -> None:
        model._runtime.engine.forward_backward(GlobalBatch.weighted(samples, reduction, 4), CrossEntropy(), {}, 0)

    return _ratio(partial(step, "per_sample"), partial(step, "per_token"), 100)


def _trust_kernels() -> None:
    """Enable the fused kernels, as a job's start-up check would on a GPU."""
    model = open_model("gpt_sft", ["trainer.limit_val_batches=1"])
    model.trainer.validate(model, verbose=False)


def _ratio(first: Callable[[], object], second: Callable[[], object], repeats: int) -> dict[str, float]:
    ratios = []
    for _ in range(repeats):
        start = now()
        _ = first()
        middle = now()
        _ = second()
        end = now()
        ratios.append((middle - start) / (end - middle))
    return {"ratio": median(ratios)}
