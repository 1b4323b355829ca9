"""The launches of real training steps would run on a GPU: Triton binds their arguments and compiles them as they are.

The interpreter skips all of that, so the parity tests cannot show it.
"""

import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

import isotron
from tests.support import pretend_triton
from tests.support.pretend_gpu import pretend_gpu
from tests.support.pretend_runs import BF16, GPU
from tests.support.pretend_triton import Pointer, with_triton
from tests.support.runs import bare_model, on_rows, only_on_cpu, write_jsonl
from tests.support.triton_compiler import compile_launches

pytestmark = [with_triton, only_on_cpu]

HOPPER, CONSUMER_AMPERE, BLACKWELL = (9, 0), (8, 6), (10, 0)
SHARED_BYTES = {HOPPER: 227 * 1024, CONSUMER_AMPERE: 99 * 1024, BLACKWELL: 227 * 1024}
"""The most that one program may have. Of the GPUs from Ampere on, none has less than consumer Ampere."""
TENSOR_MEMORY_COLUMNS = 512
MOST_SPILLED_BYTES = 256

DROPOUT = ["model.hidden_dropout=0.1", "model.attention_dropout=0.1"]
LLAMA = ["model.position_embedding_type=rope", "model.normalization=rmsnorm", "model.activation=swiglu"]
SMALL = {"num_layers": 1, "hidden_size": 32, "ffn_hidden_size": 64, "num_attention_heads": 2}


def stack(channels, prefix="model"):
    return [f"{prefix}.{key}={value}" for key, value in (SMALL | {"kv_channels": channels}).items()]


JOBS = {
    "experts, dropout, heads of 128": (
        "gpt_sft",
        [BF16, *stack(128), *LLAMA, *DROPOUT, "model.num_query_groups=1", "model.num_moe_experts=4"],
    ),
    "T5, dropout, heads of 64": ("t5_sft", [BF16, *stack(64, "model.encoder"), *stack(64, "model.decoder"), *DROPOUT]),
    "a cap, a window, heads of 256": (
        "gpt_sft",
        [BF16, *stack(256), "model.attn_logit_softcapping=50", "model.window_size=4096"],
    ),
    "fp16, heads of 512": ("gpt_sft", ["trainer.precision=16", *stack(512)]),
    "fp32, heads of 64": ("gpt_sft", ["trainer.precision=32", *stack(64)]),
}
FIRST = next(iter(JOBS))
CASES = [(job, HOPPER) for job in JOBS]
CASES += [(FIRST, CONSUMER_AMPERE), ("fp16, heads of 512", CONSUMER_AMPERE), (FIRST, BLACKWELL)]
# Triton would compile again for a number that is 1, and for one that is a multiple of 16.
LENGTHS = [7, 16, 1, 35]


class StepMarks(Callback):
    def __init__(self):
        self.starts = []

    def on_train_batch_start(self, *args):
        self.starts.append(len(pretend_triton.launches))


def record(recipe, overrides, capability, folder):
    """Train a step for each of `LENGTHS`, and validate. Return the launches, and where those of each step start."""
    rows = write_jsonl(folder / "rows.jsonl", [{"input": "", "output": "x" * length} for length in LENGTHS])
    job = [GPU, *overrides, *on_rows(rows, 1), "model.micro_batch_size=1", f"trainer.max_steps={len(LENGTHS)}"]
    kernels = import_module("isotron.nn.triton_kernels")
    real_blocks = patch.object(kernels, "_BLOCK_ELEMENTS", kernels._BLOCK_ELEMENTS)
    with pretend_gpu(capability), real_blocks:
        model = bare_model(recipe, *job, "trainer.limit_val_batches=1", callbacks=[marks := StepMarks()])
        model.trainer.fit(model)
        assert "tiled attention" in model._runtime.engine.backend.fused_kernels
        return list(pretend_triton.launches), marks.starts


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return {case: record(*JOBS[case[0]], case[1], tmp_path_factory.mktemp("job")) for case in CASES}


@pytest.fixture(scope="module")
def compiled(recorded):
    requests = {case: (case[1], launches, {}) for case, (launches, _) in recorded.items()}
    launches, starts = recorded[FIRST, HOPPER]
    dropout, forward = (
        next(each for each in launches[starts[0] :] if each.kernel == name)
        for name in ("_dropout_kernel", "forward_kernel")
    )
    requests["seed: int"] = HOPPER, [dropout], {"seed": int}
    # No model has sinks yet. They are the fourth argument.
    with_sinks = (*forward.args[:3], Pointer(torch.float32, 0), *forward.args[4:])
    requests["sinks"] = HOPPER, [forward, replace(forward, args=with_sinks)], {}
    return compile_launches(requests)


def lost_scalars(binaries):
    """Name the arguments whose values do not fit the types that Triton has bound them to."""

    def fits(value, kind):
        if kind == "fp32":
            return float(np.float32(value)) == pytest.approx(value, rel=2**-24, abs=0)
        limits = np.iinfo({"i": "int", "u": "uint"}[kind[0]] + kind[1:])
        return isinstance(value, int) and limits.min <= value <= limits.max

    return {(each.kernel, name) for each in binaries for name, bound in each.scalars.items() if not fits(*bound)}


def test_the_steps_launch_every_kernel_of_the_package(recorded):
    sources = "\n".join(path.read_text() for path in Path(isotron.__file__).parent.rglob("*.py"))
    jitted = re.findall(r"^@triton\.jit.*\ndef (\w+)", sources, re.MULTILINE)
    assert len(jitted) == sources.count("@triton.jit")
    # A function that is called by name is part of a kernel. The others can only be launched.
    kernels = {name for name in jitted if not re.search(rf"(?<!def )\b{name}\(", sources)}
    in_steps = [launches[starts[0] :] for (_, device), (launches, starts) in recorded.items() if device == HOPPER]
    assert {launch.kernel for launches in in_steps for launch in launches} == kernels


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_scalar_fits_the_type_that_it_is_bound_to(compiled, case):
    assert not lost_scalars(compiled[case])


def test_a_seed_that_is_annotated_as_int_is_caught(compiled):
    assert lost_scalars(compiled["seed: int"]) == {("_dropout_kernel", "seed")}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_kernel_fits_its_device(compiled, case):
    for binary in compiled[case]:
        assert binary.shared_bytes <= SHARED_BYTES[case[1]], binary
        assert binary.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, binary
        assert binary.spilled_bytes <= MOST_SPILLED_BYTES, binary


@pytest.mark.parametrize("job", JOBS)
def test_new_lengths_and_seeds_compile_nothing(recorded, compiled, job):
    """Not even the first step does, so the start-up check has run the very binaries that the job runs."""
    _, starts = recorded[job, HOPPER]
    binaries = compiled[job, HOPPER]
    lengths = {each.scalars["num_queries"][0] for each in binaries if each.kernel == "forward_kernel"}
    assert lengths >= set(LENGTHS)
    checked = {each.identity for each in binaries[: starts[0]]}
    assert not {each.kernel for each in binaries[starts[0] :] if each.identity not in checked}


def test_no_kernel_multiplies_as_tf32_or_adds_with_atomics(compiled):
    assert not {each.kernel for case in CASES for each in compiled[case] if each.uses_tf32 or each.uses_atomics}


def test_sinks_compile(compiled):
    without, with_sinks = compiled["sinks"]
    assert with_sinks.identity != without.identity
    assert with_sinks.shared_bytes <= SHARED_BYTES[HOPPER]
