"""The parts that check results. Their tiny models have uneven and fully masked samples."""

import logging
import warnings
from collections.abc import Callable
from functools import cache, partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from benchmarks import plan_accuracy
from benchmarks.gpu_check.report import attempt
from benchmarks.harness import device
from isotron.models import MegatronGPTModel, MegatronT5Model
from isotron.nn.kernels import tiled_attention
from isotron.parallel import mcore
from isotron.training.callbacks.probe import relative_error
from tests.support import attention, balancing, families, reference
from tests.support import dropout as with_masks
from tests.support.recipes import RECIPE_TASKS
from tests.support.runs import BRANCHING_ROWS, UNEVEN_ROWS, bare_model, logged, on_rows, take_steps, train, write_jsonl

Row = dict[str, Any]

PRECISIONS = {"fp32": ("32", torch.float32), "bf16": ("bf16", torch.bfloat16)}
MODELS = ("gpt_sft", "bert_pretrain", "t5_sft", "neva_sft")
SPLITS = {
    "micro-batch 1": ["model.micro_batch_size=1"],
    "micro-batch 7, full recompute": ["model.micro_batch_size=7", "model.activations_checkpoint_granularity=full"],
    "padded, selective recompute": [
        "model.data.packed_sequence=false",
        "model.activations_checkpoint_granularity=selective",
    ],
    "token budget, distributed optimizer": ["model.micro_batch_tokens=90", "model.optim.name=distributed_fused_adam"],
}
LLAMA_LIKE = ["model.position_embedding_type=rope", "model.normalization=rmsnorm", "model.activation=swiglu"]
SHAPES = {
    "heads of 64": ["model.kv_channels=64"],
    "heads of 256 in groups, with a window": [
        "model.kv_channels=256",
        "model.num_query_groups=2",
        "model.window_size=9",
    ],
    "experts": ["model.num_moe_experts=8"],
    "heads of 128, with exact dropout": ["model.kv_channels=128", "model.exact_attention_dropout=true"],
    "heads of 512, with a cap": ["model.kv_channels=512", "model.attn_logit_softcapping=50"],
}
ATTENTION_CASES = ("a context rank with a window", "few queries, and unseen keys", "shared prefixes")
DROPOUT_PROB = 0.2
DROPOUT = [f"model.hidden_dropout={DROPOUT_PROB}", f"model.attention_dropout={DROPOUT_PROB}"]
MOST_WAITS = 2


def kernels(folder: str) -> None:
    if device() != "cuda":
        attempt("without a GPU", lambda: {"measured": "no kernel to check", "is_ok": True})
        return
    for with_engine in (False, True) if mcore.has_transformer_engine() else (False,):
        for name, shape in SHAPES.items():
            overrides = [*LLAMA_LIKE, *shape, "trainer.precision=bf16", f"model.transformer_engine={with_engine}"]
            attempt(f"{name}{', Transformer Engine' * with_engine}", partial(_fused_kernels, overrides))
    for name in ATTENTION_CASES:
        for precision in PRECISIONS:
            attempt(f"tiled attention, {name}, {precision}", partial(_tiled_attention, name, precision))
    for recipe in ("gpt_pretrain", "gpt_kto", *MODELS[1:]):
        attempt(f"waits in a step of {recipe}", partial(_waits, recipe))
    attempt("waits in a step with dropout", partial(_waits, "gpt_pretrain", *DROPOUT))
    if torch.cuda.get_device_capability()[0] in (9, 10):  # Elsewhere there is no grouped matmul.
        attempt("waits in a step with experts", partial(_waits, "gpt_pretrain", *SHAPES["experts"]))


def recipes(folder: str) -> None:
    for recipe in RECIPE_TASKS:
        for precision in PRECISIONS:
            attempt(f"{recipe}, {precision}", partial(_step, folder, recipe, precision, []))
    for precision in PRECISIONS:
        attempt(f"gpt_sft, long and wide, {precision}", partial(_large_step, Path(folder, "large"), precision))


def splits(folder: str) -> None:
    for recipe in MODELS:
        for name, split in SPLITS.items():
            for precision in PRECISIONS:
                attempt(f"{recipe}, {name}, {precision}", partial(_step, folder, recipe, precision, split))


def dropout(folder: str) -> None:
    source = reference.save_tiny_model("gpt2", Path(folder, "gpt2"))
    job = [f"model.restore_from_path={source}", *on_rows(write_jsonl(source / "rows.jsonl", UNEVEN_ROWS)), *DROPOUT]
    expected = cache(partial(with_masks.expected_step, source, UNEVEN_ROWS, DROPOUT_PROB))
    for precision in PRECISIONS:
        attempt(f"gpt_sft, {precision}", partial(_judged, "gpt_sft", job, precision, expected))
    for recipe in MODELS[1:]:
        attempt(f"{recipe}, packed against padded and recomputed, fp32", partial(_two_splits, folder, recipe))


def prefixes(folder: str) -> None:
    # Long enough for several tiles of attention, before the branches and within them.
    rows = [{"input": "Read this first. " * 20 + row["input"], "output": row["output"] * 20} for row in BRANCHING_ROWS]
    for name in ("llama", "mistral-window"):
        source = reference.save_tiny_model(name, Path(folder, name), max_position_embeddings=1024, num_hidden_layers=2)
        job = [f"model.restore_from_path={source}", *on_rows(write_jsonl(source / "rows.jsonl", rows), len(rows))]
        job += ["model.data.share_prefixes=true", f"model.micro_batch_size={len(rows)}"]
        expected = cache(partial(reference.expected_step, source, rows, "per_sample"))
        for precision in PRECISIONS:
            attempt(f"{name}, {precision}", partial(_judged, "gpt_sft", job, precision, expected))


def layers(folder: str) -> None:
    experts = balancing.Experts(Path(folder, "experts"))
    jobs = {"experts, with a first pass": ([*experts.overrides, "model.micro_batch_size=4"], experts.expected_step)}
    jobs["experts, in one micro-batch"] = [*experts.overrides, "model.micro_batch_size=7"], experts.expected_step
    for name in ("gemma2", "gemma3_text"):
        source = families.save(name, Path(folder, name))
        job = [f"model.restore_from_path={source}", *on_rows(write_jsonl(source / "rows.jsonl", UNEVEN_ROWS))]
        jobs[name] = job, partial(reference.expected_step, source, UNEVEN_ROWS, "per_sample")
    for name, (job, expected) in jobs.items():
        for precision in PRECISIONS:
            attempt(f"{name}, {precision}", partial(_judged, "gpt_sft", job, precision, expected))
    if device() == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = True  # As in NVIDIA's containers. This part has its own process.
        job, expected = jobs["experts, with a first pass"]
        attempt("experts, fp32, where the host allows TF32", partial(_judged, "gpt_sft", job, "fp32", expected))


def resume(folder: str) -> None:
    for recipe in ("gpt_pretrain", "t5_pretrain"):
        for precision in PRECISIONS:
            attempt(f"{recipe}, {precision}", partial(_resumed, Path(folder, recipe, precision), recipe, precision))


def generation(folder: str) -> None:
    for name in ("llama", "mistral-window", "t5"):
        for precision in PRECISIONS:
            attempt(f"{name}, {precision}", partial(_generated, folder, name, precision))


def plan(folder: str) -> None:
    """On a GPU, models of up to a billion parameters. On the CPU, three small ones show that the comparison runs."""
    Path(folder).mkdir()
    on_gpu = device() == "cuda"
    jobs = plan_accuracy.jobs(Path(folder), scale=4 if on_gpu else 0.25, several_ranks=False)
    for name in list(jobs)[:: 1 if on_gpu else 3]:
        attempt(name, partial(_planned, jobs[name]))


def _planned(job: list[str]) -> Row:
    planned, measured = plan_accuracy.compare(job, saves=False)  # Saving would take longer than the steps.
    error = planned / measured - 1
    return {
        "measured": f"{measured:.2f} GiB, and {planned:.2f} planned: {error:+.0%}",
        "allowed": f"{plan_accuracy.TOLERANCE:.0%}",
        "is_ok": abs(error) <= plan_accuracy.TOLERANCE,
    }


def _fused_kernels(overrides: list[str]) -> Row:
    """Run the start-up check of a pretraining job. By default here, flash attention draws the dropout."""
    logger = logging.getLogger("isotron.kernels")
    warned = BufferingHandler(100)
    logger.addHandler(warned)
    try:
        job = ["model.exact_attention_dropout=false", "trainer.max_steps=1", "trainer.limit_val_batches=0"]
        model = bare_model("gpt_pretrain", *DROPOUT, *job, *overrides)
        model.trainer.fit(model)
    finally:
        logger.removeHandler(warned)
    backend = model._runtime.engine.backend
    error = "\n".join(record.getMessage() for record in warned.buffer)
    measured = f"{backend}; {', '.join(backend.fused_kernels)}"
    return {"measured": measured, "allowed": "no kernel replaced", "is_ok": not error, "error": error}


def _tiled_attention(name: str, precision: str) -> Row:
    """Compare our kernel's output and gradients with attention from its definition in fp64."""
    dtype = PRECISIONS[precision][1]
    errors = attention.errors(tiled_attention.fused, attention.CASES[name], dtype, torch.device("cuda", 0))
    limit = reference.TOLERANCE if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    of_output, *of_gradients = errors.values()
    worst = float(torch.tensor(of_gradients).max())  # Unlike Python's `max`, it keeps a NaN.
    return _within("{:.1e} in the output, {:.1e} in a gradient", [of_output, worst], [limit] * 2)


def _waits(recipe: str, *overrides: str) -> Row:
    """CUDA warns of each wait between the end of the second step and the end of the third."""

    class Watcher(Callback):
        def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
            torch.cuda.set_sync_debug_mode("warn" if trainer.global_step == 2 else "default")

    job = ["trainer.precision=bf16", "trainer.max_steps=3", "trainer.limit_val_batches=0"]
    model = bare_model(recipe, *job, *overrides, callbacks=[Watcher()])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.trainer.fit(model)
    places = [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
    is_ok = 0 < len(places) <= MOST_WAITS
    return {"measured": str(len(places)), "allowed": str(MOST_WAITS), "is_ok": is_ok, "error": "\n".join(places)}


@cache
def _task(folder: str, recipe: str) -> Any:
    return RECIPE_TASKS[recipe](Path(folder, recipe))


@cache
def _expected(folder: str, recipe: str, dtype: torch.dtype) -> reference.Expected:
    return _task(folder, recipe).expected_step(dtype)


def _step(folder: str, recipe: str, precision: str, split: list[str]) -> Row:
    return _judged(recipe, [*_task(folder, recipe).overrides, *split], precision, partial(_expected, folder, recipe))


def _two_splits(folder: str, recipe: str) -> Row:
    job = [*_task(folder, recipe).overrides, *DROPOUT, "model.micro_batch_size=4"]
    (packed,) = take_steps(recipe, *job)
    (padded,) = take_steps(recipe, *job, *SPLITS["padded, selective recompute"], "model.micro_batch_size=3")
    errors = abs(padded.loss / packed.loss - 1), relative_error(padded.gradient, packed.gradient)
    return _within("{:.1e} in loss, {:.1e} in gradient", errors, [reference.TOLERANCE] * 2)


def _large_step(folder: Path, precision: str) -> Row:
    """Long enough and wide enough for several tiles of attention, and several tiles of logits each way."""
    sizes = {"vocab_size": 17000, "max_position_embeddings": 1024, "num_hidden_layers": 1}
    source = reference.save_tiny_model("llama", folder, **sizes)
    rows = [
        {"input": f"Count from {start}.", "output": " ".join(map(str, range(start, 330)))}
        for start in range(80, 140, 10)
    ]
    job = [f"model.restore_from_path={source}", *on_rows(write_jsonl(folder / "rows.jsonl", rows), len(rows))]
    job.append(f"model.micro_batch_size={len(rows)}")
    return _judged("gpt_sft", job, precision, lambda dtype: reference.expected_step(source, rows, dtype=dtype))


def _judged(recipe: str, job: list[str], precision: str, expected: Callable[[torch.dtype], reference.Expected]) -> Row:
    """In bf16, the gradient may be twice as far off as that of transformers in bf16."""
    setting, dtype = PRECISIONS[precision]
    exact = expected(torch.float64)
    (step,) = take_steps(recipe, *job, f"trainer.precision={setting}")
    errors = abs(step.loss / exact.loss - 1), relative_error(step.gradient, exact.gradient)
    limits = reference.TOLERANCE, reference.TOLERANCE
    if dtype != torch.float32:
        limits = 1e-2, 2 * relative_error(expected(dtype).gradient, exact.gradient)
    return _within("{:.1e} in loss, {:.1e} in gradient", errors, limits)


def _resumed(folder: Path, recipe: str, precision: str) -> Row:
    """CUDA's sums come in no fixed order, so two runs differ by rounding. Other dropout would differ by far more."""
    job = [f"trainer.precision={PRECISIONS[precision][0]}", "trainer.max_steps=4", "trainer.limit_val_batches=1"]
    job += ["model.optim.lr=1e-2", "model.optim.eps=1e-2"]
    train(recipe, folder / "whole", *job)
    assert train(recipe, folder / "resumed", *job, "exp_manager.max_time_per_run=00:00:00:00").global_step == 1
    train(recipe, folder / "resumed", *job)
    errors = []
    for metric in ("reduced_train_loss", "grad_norm"):
        whole, resumed = (logged(folder / name, metric) for name in ("whole", "resumed"))
        errors.append(max(abs(resumed[step] / value - 1) for step, value in whole.items()))
    limits = (1e-5, 1e-5) if precision == "fp32" else (5e-4, 5e-3)
    return _within("{:.1e} in loss, {:.1e} in the gradient's norm", errors, limits)


def _generated(folder: str, name: str, precision: str) -> Row:
    """Two logits may tie within rounding, so a token is judged by how far below the best transformers puts it."""
    prompts = ["A", "A much longer prompt than the first, and again. " * 12, "Some more"]
    if name == "t5":
        task = _task(folder, "t5_sft")
        model_class = MegatronT5Model
        source = task.source
        theirs = task.load()
    else:
        source = reference.save_tiny_model(name, Path(folder, name))
        model_class = MegatronGPTModel
        theirs = reference.load(source)
    model = model_class.restore_from(source, map_location=device()).to(PRECISIONS[precision][1])
    shortfall = 0.0
    for prompt, ids in zip(prompts, model.generate(prompts, {"max_length": 24})["token_ids"], strict=True):
        given = model.tokenizer.text_to_ids(prompt)
        ids = torch.tensor(ids)
        with torch.no_grad():
            if name == "t5":
                logits = theirs(torch.tensor([[*given, model.tokenizer.eos_id]]), labels=ids[None]).logits[0]
                new = ids
            else:
                logits = theirs(ids[None]).logits[0, len(given) - 1 : -1]
                new = ids[len(given) :]
        shortfall = max(shortfall, float((logits.amax(1) - logits[range(len(new)), new]).max()))
    return _within("{:.1e} below the best logit", [shortfall], [1e-5 if precision == "fp32" else 0.1])


def _within(form: str, errors: Any, limits: Any) -> Row:
    is_ok = all(error <= limit for error, limit in zip(errors, limits, strict=True))
    return {"measured": form.format(*errors), "allowed": ", ".join(f"{limit:.1e}" for limit in limits), "is_ok": is_ok}
