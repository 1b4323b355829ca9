"""Prints a plan with a Slurm script that resumes whenever it is requeued, and writes the plan as JSON."""

import json
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotron.commands.console import output
from isotron.commands.plan.planner import Plan
from isotron.configs.architecture import Architecture
from isotron.configs.model import ModelConfig
from isotron.configs.secrets import STAND_IN
from isotron.configs.trainer import TrainerConfig
from isotron.errors import IsotronError
from isotron.planning.budgets import describe
from isotron.planning.layouts import Choice
from isotron.planning.machine import MIB, gib
from isotron.planning.timing import duration
from isotron.process_state import print_exactly

_NOTABLY_FASTER = 0.9
_HOST_MEMORY_MARGIN = 1.25
_SLOW_WRITE_RATE = 2e8  # Bytes a second, for each node.
_LEAST_NOTICE_SECONDS = 600
_MOST_NOTICE_SECONDS = 3600
_MOST_SECONDS_BETWEEN_CHECKPOINTS = 1800

_CHECK = '\n: "${{{0}:?This script leaves out a secret. Export it before sbatch.}}"\n'
_SCRIPT = """#!/bin/bash
#SBATCH --job-name={name}
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node={tasks}
#SBATCH --cpus-per-task=4
#SBATCH {resources}
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@{notice}
#SBATCH --requeue
#SBATCH --open-mode=append
{checks}
# {minutes} minutes before the time limit, have the ranks save and exit.
# When preempted, they get SIGTERM, and unless the partition has a GraceTime, only about 30 s to save {checkpoint}.
# If that is too short, the run resumes from the previous checkpoint. One is written every {interval}.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM

srun --kill-on-bad-exit isotron train \\
  {arguments} &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # A signal ends a wait early.
wait "$step"
status=$?

if "$out_of_time"; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
"""


def print_plan(plan: Plan, train_arguments: Sequence[str]) -> None:
    _print_sizes(plan)
    _print_own(plan)
    _print_fitting(plan)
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
        output.print(f"\n{plan.layouts.advice(plan.fitting)}")


def refusal(plan: Plan) -> str:
    return (
        f"The ranks cannot hold this layout: one needs {gib(plan.own.peak.bytes)}, and can use "
        f"{gib(plan.capacity.usable_bytes)} (device_memory_gib). {plan.layouts.advice(plan.fitting)}"
    )


def write_plan(plan: Plan, name: str) -> None:
    choices = [plan.own, *(choice for choice in plan.fitting if choice.config != plan.own.config)]
    figures = {"parameters": plan.weights.total, "layouts": [_as_json(plan, choice) for choice in choices]}
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(figures, indent=2) + "\n")
    except OSError as error:
        raise IsotronError(f"Cannot write {path} (plan_file): {error.strerror}.") from error


def _as_json(plan: Plan, choice: Choice) -> dict[str, Any]:
    return {
        "overrides": choice.overrides,
        "peak_bytes": choice.peak.bytes,
        "step_seconds": choice.step_seconds,
        "run_seconds": plan.steps and plan.steps * choice.step_seconds,
        "data_parallel_size": plan.cluster.data_ranks(choice.config),
        "micro_batch_tokens": choice.budget.tokens,
        "recomputed_layers": choice.budget.recomputed_layers,
    }


def _print_sizes(plan: Plan) -> None:
    config = plan.job.model
    weights = plan.weights
    workload = plan.layouts.memory.workload
    cluster = plan.cluster
    capacity = plan.capacity
    steps = f"{plan.steps:,}" if plan.steps else "an unknown number (set trainer.max_steps)"
    steps += f" of {config.global_batch_size:,} samples"
    samples = f"{workload.tokens_per_step:,.0f} tokens a step; "
    if plan.steps_per_epoch:
        steps += f"; an epoch has {plan.steps_per_epoch:,}"
        samples += f"the longest sample has {workload.longest.tokens:,}"
        samples += " (built-in data: no file is named)" * config.data.is_built_in
    else:
        samples += f"no file is named, so every sample is taken to have {workload.longest.tokens:,}"
    devices = "GPUs" if capacity.on_gpu else "CPU"
    precision = str(cluster.dtype).removeprefix("torch.")
    active = f"; a token uses {weights.active:,}" if weights.active < weights.total else ""
    rows = {
        "Parameters": f"{weights.total:,}, of which {weights.trained:,} are trained{active}",
        "Steps": steps,
        "Data": samples,
        "Ranks": f"{cluster.num_nodes} x {cluster.ranks_per_node} on {devices}, in {precision}",
        "Memory": f"{gib(capacity.total_bytes)} a rank, {capacity.origin}"
        + (f"; {gib(capacity.usable_bytes)} of it for tensors" if capacity.on_gpu else ""),
        "Times": f"rough estimates for {plan.layouts.time.rates.device}, without validation and checkpoints",
    }
    for name, text in rows.items():
        output.print(f"{name:12}{text}")


def _print_own(plan: Plan) -> None:
    own = plan.own
    peak = own.peak
    config = plan.job.model
    stages = config.pipeline_model_parallel_size
    output.print(f"\nYour layout: {_summary(plan, own)}")
    output.print(f"A rank's peak{f', on stage {peak.stage + 1} of {stages}' if stages > 1 else ''}:")
    width = max(map(len, peak.parts))
    for name, size in peak.parts.items():
        output.print(f"  {name:{width}}  {gib(size):>12}")
    output.print(f"  {'total':{width}}  {gib(peak.bytes):>12}  {'fits' if plan.own_fits else 'DOES NOT FIT'}")
    if plan.own_fits:
        run = f", and the run {duration(plan.steps * own.step_seconds)}" if plan.steps else ""
        output.print(f"A step takes about {duration(own.step_seconds)}{run}.")
        if plan.fitting and (best := plan.fitting[0].step_seconds) < _NOTABLY_FASTER * own.step_seconds:
            output.print(f"The first layout below is about {own.step_seconds / best:.1f} times as fast.")
    if config.global_batch_size < plan.cluster.world_size:
        output.print(
            f"A step has fewer samples than there are ranks, so at most {config.global_batch_size} can be data ranks. "
            "A larger model.global_batch_size would use them better."
        )
    if plan.capacity.is_assumed:
        output.print("The devices are not here. Give their memory in device_memory_gib.")


def _print_fitting(plan: Plan) -> None:
    if not plan.fitting:
        return
    output.print("\nLayouts that fit, the likely fastest first, and the simpler first where two are close:")
    output.print(f"  {'a step':>9}  {'the run':>9}  {'peak':>10}")
    for choice in plan.fitting:
        run = duration(plan.steps * choice.step_seconds) if plan.steps else "?"
        output.print(
            f"  {duration(choice.step_seconds):>9}  {run:>9}  {gib(choice.peak.bytes):>10}  {_summary(plan, choice)}"
        )
        output.print(f"    {' '.join(choice.overrides) or '(no overrides)'}")


def _summary(plan: Plan, choice: Choice) -> str:
    config = choice.config
    architecture = plan.layouts.memory.spec.architecture
    sizes = {
        "DP": plan.cluster.data_ranks(config),
        "TP": config.tensor_model_parallel_size,
        "PP": config.pipeline_model_parallel_size,
        "CP": config.context_parallel_size,
    }
    parts = [" x ".join(f"{name}{size}" for name, size in sizes.items() if size > 1) or "one rank"]
    features = {
        f"EP{config.expert_model_parallel_size}": config.expert_model_parallel_size > 1,
        "interleaved": config.chunks_per_rank > 1,
        _uneven_stages(config, architecture): config.has_uneven_stages,
        "sharded optimizer": config.optim.on_replicas(plan.cluster.replicas(config)).is_distributed,
    }
    parts += [name for name, is_on in features.items() if is_on]
    return f"{', '.join(parts)}; micro-batches of {describe(config, architecture, choice.budget)}"


def _uneven_stages(config: ModelConfig, architecture: Architecture) -> str:
    depth = max(stack.num_layers for stack in architecture.stacks().values())
    return f"stages of {'/'.join(map(str, config.stage_layers(depth)))} layers"


def _print_script(plan: Plan, layout: str, arguments: Sequence[str], choice: Choice) -> None:
    output.print(f"\nAn sbatch script for {layout}. Submit it from this folder:\n")
    # Not through the console, which would change the tabs in an override.
    print_exactly(_sbatch_script(plan, arguments, choice), end="")


def _sbatch_script(plan: Plan, arguments: Sequence[str], choice: Choice) -> str:
    """Write the script for `arguments`, which are those of `isotron train`."""
    job = plan.job
    cluster = plan.cluster
    tasks = cluster.ranks_per_node
    if cluster.accelerator == "cuda":
        # A checkpoint passes through the host's memory, so the job asks for all of it.
        resources = f"--gpus-per-node={tasks} --mem=0"
    else:
        resources = f"--mem={int(tasks * choice.peak.bytes * _HOST_MEMORY_MARGIN / MIB)}M"
    needed = ("create_checkpoint_callback", "resume_if_exists")
    resuming = [f"exp_manager.{key}=true" for key in needed if not getattr(job.exp_manager, key)]
    interval = job.trainer.validation_interval(plan.steps_per_epoch or plan.steps or 1)
    most_steps = max(int(_MOST_SECONDS_BETWEEN_CHECKPOINTS / choice.step_seconds), 1)
    if interval > most_steps and job.trainer.val_check_interval == TrainerConfig.val_check_interval:
        interval = most_steps
        resuming.append(f"trainer.val_check_interval={interval}")
    stored = 4 * (plan.weights.trained + plan.weights.optimizer_state)  # In fp32.
    saving = 2 * choice.step_seconds + stored / (cluster.num_nodes * _SLOW_WRITE_RATE)
    notice = min(max(60 * math.ceil(saving / 60), _LEAST_NOTICE_SECONDS), _MOST_NOTICE_SECONDS)
    return _SCRIPT.format(
        checks="".join(map(_CHECK.format, dict.fromkeys(STAND_IN.findall(" ".join(arguments))))),
        notice=notice,
        minutes=notice // 60,
        checkpoint=gib(stored),
        interval=f"{interval:,} steps, or about {duration(interval * choice.step_seconds)}",
        name=job.recipe,
        nodes=cluster.num_nodes,
        tasks=tasks,
        resources=resources,
        arguments=" \\\n  ".join(_lines([*arguments, *resuming])),
    )


def _lines(arguments: Sequence[str]) -> list[str]:
    """Quote the arguments for the shell, one to a line. An option's value stays on its line."""
    lines: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before.startswith("-") and not argument.startswith("-"):
            lines[-1] += f" {shlex.quote(argument)}"
        else:
            lines.append(shlex.quote(argument))
    return lines
