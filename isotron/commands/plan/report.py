"""Shows a plan, and writes it as JSON."""

import json
from collections.abc import Sequence
from pathlib import Path

from isotron.commands.console import output
from isotron.commands.plan.planner import Plan
from isotron.commands.plan.sbatch import sbatch_script
from isotron.errors import IsotronError
from isotron.planning.layouts import Choice
from isotron.planning.machine import GIB


def print_plan(plan: Plan, train_arguments: Sequence[str]) -> None:
    _print_sizes(plan)
    _print_peak(plan)
    if plan.fitting:
        output.print("\nLayouts that fit, the likely fastest first:")
    for choice in plan.fitting:
        output.print(f"  {_gib(choice.peak.bytes):>10}  {' '.join(choice.overrides)}")
    if plan.is_refused:
        return
    if plan.own_fits:
        _print_script(plan, "your layout", train_arguments, plan.own)
    elif plan.fitting:
        best = plan.fitting[0]
        replaced = {override.partition("=")[0] for override in best.overrides}
        kept = [each for each in train_arguments if each.partition("=")[0] not in replaced]
        _print_script(plan, "the first of these", [*kept, *best.overrides], best)
    else:
        output.print(f"\n{_advice(plan)}")


def refusal(plan: Plan) -> str:
    return (
        f"The ranks cannot hold this layout: one needs {_gib(plan.own.peak.bytes)}, and can use "
        f"{_gib(plan.capacity.usable_bytes)} (device_memory_gib). {_advice(plan)}"
    )


def write_plan(plan: Plan, name: str) -> None:
    choices = [plan.own, *(choice for choice in plan.fitting if choice.config != plan.own.config)]
    layouts = [{"overrides": choice.overrides, "peak_bytes": choice.peak.bytes} for choice in choices]
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"parameters": plan.model.weights.total, "layouts": layouts}, indent=2) + "\n")
    except OSError as error:
        raise IsotronError(f"Cannot write {path} (plan_file): {error.strerror}.") from error


def _print_sizes(plan: Plan) -> None:
    config = plan.job.model
    weights = plan.model.weights
    workload = plan.model.workload
    cluster = plan.model.cluster
    capacity = plan.capacity
    on_gpu = cluster.accelerator == "cuda"
    steps = f"{workload.steps:,} of {config.global_batch_size:,} samples; an epoch has {plan.steps_per_epoch:,}"
    samples = f"{workload.tokens_per_step:,.0f} tokens a step; the longest sample has {workload.longest:,}"
    precision = str(cluster.dtype).removeprefix("torch.")
    active = f"; a token uses {weights.active:,}" if weights.active < weights.total else ""
    rows = {
        "Parameters": f"{weights.total:,}, of which {weights.trained:,} are trained{active}",
        "Steps": steps,
        "Data": samples + (" (built-in data: no file is named)" if config.data.is_built_in else ""),
        "Ranks": f"{cluster.num_nodes} x {cluster.ranks_per_node} on {'GPUs' if on_gpu else 'CPU'}, in {precision}",
        "Memory": f"{_gib(capacity.total_bytes)} a rank, {capacity.origin}"
        + (f"; {_gib(capacity.usable_bytes)} of it for tensors" if on_gpu else ""),
    }
    for name, text in rows.items():
        output.print(f"{name:12}{text}")


def _print_peak(plan: Plan) -> None:
    peak = plan.own.peak
    stages = plan.job.model.pipeline_model_parallel_size
    where = f", on stage {peak.stage + 1} of {stages}" if stages > 1 else ""
    output.print(f"\nA rank's peak at your layout{where}:")
    width = max(map(len, peak.parts))
    for name, size in peak.parts.items():
        output.print(f"  {name:{width}}  {_gib(size):>12}")
    verdict = "fits" if plan.own_fits else "DOES NOT FIT"
    output.print(f"  {'total':{width}}  {_gib(peak.bytes):>12}  {verdict}")
    if plan.capacity.is_assumed:
        output.print("The devices are not here. Give their memory in device_memory_gib.")


def _print_script(plan: Plan, layout: str, arguments: Sequence[str], choice: Choice) -> None:
    output.print(f"\nAn sbatch script for {layout}. Submit it from this folder:\n")
    # Not through the console, which would change the tabs in an override.
    print(sbatch_script(plan.job, plan.model.cluster, arguments, choice.peak.bytes), end="", flush=True)


def _advice(plan: Plan) -> str:
    if plan.fitting:
        return f"This one fits: {' '.join(plan.fitting[0].overrides)}"
    return "No layout of these ranks fits. Add ranks, shorten the samples, or set model.peft.peft_scheme=lora."


def _gib(size: int) -> str:
    return f"{size / GIB:,.2f} GiB"
