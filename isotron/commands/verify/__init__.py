"""`isotron verify` takes one step under each split, and compares its loss and gradient with a baseline's."""

import gc
import json
import logging
import math
import tempfile
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from rich.table import Table
from safetensors.torch import load_file, save_file

from isotron.commands.console import configure_console, output
from isotron.commands.launch.jobs import build_model, muted
from isotron.commands.launch.ranks import run_on_ranks
from isotron.commands.verify.cases import Case, candidate_cases, own_case
from isotron.configs.job import Job, parse_job
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.grouping import Grouper
from isotron.errors import IsotronError
from isotron.parallel.cluster import Cluster
from isotron.training.callbacks.probe import GradientProbe, StepResult, relative_error
from isotron.training.runtime import runtime_of
from isotron.training.trainer import bare_trainer

LOSS_TOLERANCE = GRADIENT_TOLERANCE = 1e-5
PRETRAINED_GRADIENT_TOLERANCE = 1e-4
HALF_TOLERANCES = {"bf16": (2e-2, 2e-1), "16": (3e-3, 3e-2)}
"""The tolerances for the loss and the gradient of a step in half precision, against the one in fp32."""
_MOST_CPU_RANKS = 4

logger = logging.getLogger("isotron")


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    gradient_error: float


def main(job: Job) -> None:
    plain_job = parse_job(Case().apply(job.values))
    cluster = Cluster.resolve(plain_job.trainer)
    runtime = runtime_of(build_model(plain_job, bare_trainer(plain_job)))
    runtime.data.prepare("fit")
    batch = runtime.data.training.batch(0)
    if batch.is_empty:
        raise IsotronError("The first batch is fully masked, so it would prove nothing. Change model.seed.")
    architecture = runtime.spec.architecture
    is_first_rank = runtime.trainer.is_global_zero
    if job.model.data.is_built_in and is_first_rank:
        logger.warning("No data file is named, so this run uses a small built-in data set.")
    if runtime.config.attention_dropout and not job.model.exact_attention_dropout and is_first_rank:
        logger.warning("These steps have exact attention dropout. On a GPU, the job's own draw follows the split.")

    cases = []
    skipped = {}
    for case in [*candidate_cases(job, architecture), *_half_precision_cases(job, cluster)]:
        if cluster.launcher and cluster.world_size % case.settings.fewest_ranks == 0:
            case = replace(case, ranks=cluster.world_size)  # Data parallelism takes the rest of what was started.
        misfit = next(case.settings.fit_problems(architecture), None)
        if reason := _nothing_to_share(case, job, batch) or misfit or _too_many_ranks(case, job, cluster):
            skipped[case.parallelism] = reason
        elif case not in cases:
            cases.append(case)
    cases.sort(key=lambda case: case.ranks)

    outcomes: dict[int, Outcome] = {}
    with tempfile.TemporaryDirectory(prefix="isotron-") as scratch:
        for ranks, group in groupby(enumerate(cases), lambda numbered: numbered[1].ranks):
            numbered = [(number, asdict(case)) for number, case in group]
            if ranks > cluster.world_size and (reason := _too_little_memory(ranks, Path(scratch), cluster)):
                skipped |= {cases[number].parallelism: reason for number, _ in numbered}
                continue
            if is_first_rank:
                logger.info(f"Taking {len(numbered)} steps on {ranks} {'rank' if ranks == 1 else 'ranks'}.")
            if ranks == cluster.world_size:
                run_cases(job.values, numbered, scratch)
            elif run_on_ranks(run_cases, ranks, job.values, numbered, scratch):
                raise IsotronError("A signal came before there was a result.")
        for path in Path(scratch).glob("*.json"):
            outcomes[int(path.stem)] = Outcome(**json.loads(path.read_text()))
    if is_first_rank:
        _report(job, [(cases[number], outcomes[number]) for number in sorted(outcomes)], skipped)


def run_cases(values: dict[str, Any], numbered_cases: list[tuple[int, dict[str, Any]]], scratch: str) -> None:
    """Run the cases on this rank. Each writes its outcome to `scratch`, and case 0 also writes its gradient."""
    configure_console()
    reference = Path(scratch) / "reference.safetensors"
    for number, case in numbered_cases:
        step = _take_step(Case(**case).apply(values))
        if dist.get_rank() == 0:
            if number == 0:
                save_file({name: tensor.clone() for name, tensor in step.gradient.items()}, reference)
            outcome = Outcome(step.loss, step.grad_norm, relative_error(step.gradient, load_file(reference)))
            reference.with_name(f"{number}.json").write_text(json.dumps(asdict(outcome)))
        del step


def _take_step(values: dict[str, Any]) -> StepResult:
    job = parse_job(values)
    probe = GradientProbe()
    trainer = bare_trainer(job, [probe])
    with muted():
        trainer.fit(build_model(job, trainer))
    step = probe.steps.pop()
    del trainer
    gc.collect()  # A model and its trainer refer to each other, and the next model needs the memory.
    if math.isfinite(step.grad_norm):
        return step
    # fp16 has overflowed. A run would skip steps until its loss scale is low enough.
    values["model"]["native_amp_init_scale"] = max(job.model.native_amp_init_scale / 16, 1.0)
    return _take_step(values)


def _half_precision_cases(job: Job, cluster: Cluster) -> list[Case]:
    dtype = Cluster.resolve(replace(job.trainer, devices=None, num_nodes=None)).dtype
    if dtype == torch.float32:
        return []
    case = own_case(job, "bf16" if dtype == torch.bfloat16 else "16")
    if not cluster.launcher and _too_many_ranks(case, job, cluster):  # The kernels are the same on one rank.
        return [case, replace(case, ranks=1, layout={"transformer_engine": job.model.transformer_engine})]
    return [case]


def _nothing_to_share(case: Case, job: Job, batch: GlobalBatch) -> str | None:
    """Give the reason to skip a case that tests prefix sharing but would share nothing, and so prove nothing."""
    if case.share_prefixes is not True or case.precision != "32":
        return None
    if job.model.dropout_keys:
        return "With dropout, training shares none."
    grouper = Grouper(micro_batch_size=case.micro_batch_size or len(batch.samples), packed=True, share_prefixes=True)
    return None if grouper.group(batch).shared_lengths else "No micro-batch of the first step has one to share."


def _too_many_ranks(case: Case, job: Job, cluster: Cluster) -> str | None:
    if cluster.launcher:
        return None if case.ranks == cluster.world_size else f"{cluster.launcher} started {cluster.world_size} ranks."
    if cluster.accelerator == "cuda" and case.ranks > torch.cuda.device_count():
        return f"It needs {case.ranks} GPUs, and there are {torch.cuda.device_count()}."
    allowed = job.trainer.devices or (_MOST_CPU_RANKS if cluster.accelerator == "cpu" else case.ranks)
    return f"It needs trainer.devices={case.ranks}." if case.ranks > allowed else None


def _too_little_memory(ranks: int, scratch: Path, cluster: Cluster) -> str | None:
    # A rank may hold weights, a gradient and two moments, beside its activations and the libraries.
    model_size = (scratch / "reference.safetensors").stat().st_size
    needed = ranks * (6 * model_size + 2**30)
    free = psutil.virtual_memory().available
    if cluster.accelerator == "cuda" or needed <= free:
        return None
    return f"{ranks} ranks may need {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} are free."


def _report(job: Job, rows: list[tuple[Case, Outcome]], skipped: dict[str, str]) -> None:
    tolerance = PRETRAINED_GRADIENT_TOLERANCE if job.model.restore_from_path else GRADIENT_TOLERANCE
    table = Table("layout", "micro-batch", "rows", "loss", "grad norm", "grad error", "", box=None, pad_edge=False)
    baseline = rows[0][1]
    failures = []
    for case, outcome in rows:
        in_loss, in_gradient = HALF_TOLERANCES.get(case.precision, (LOSS_TOLERANCE, tolerance))
        agrees = abs(outcome.loss - baseline.loss) <= in_loss * abs(baseline.loss)
        agrees &= abs(outcome.grad_norm - baseline.grad_norm) <= in_gradient * baseline.grad_norm
        agrees &= outcome.gradient_error <= in_gradient
        if not agrees:
            failures.append(case)
        numbers = f"{outcome.loss:.6f}", f"{outcome.grad_norm:.6f}", f"{outcome.gradient_error:.1e}"
        form = "packed" if case.packed else "padded"
        table.add_row(
            case.parallelism, str(case.micro_batch_size or "by tokens"), form, *numbers, "ok" if agrees else "DIFFERS"
        )
    output.width = max(output.width, 100)
    output.print(table)
    for layout, reason in skipped.items():
        output.print(f"Skipped {layout}: {reason}")

    limits = f"{LOSS_TOLERANCE:.0e} in loss and {tolerance:.0e} in gradient"
    for precision in {case.precision for case, _ in rows} & HALF_TOLERANCES.keys():
        limits += ", or {:.0e} and {:.0e} in half precision".format(*HALF_TOLERANCES[precision])
    verdict = f"{len(failures)} of {len(rows)} steps differ from the first by more than {limits}." if failures else ""
    if failures and all(case.precision != "32" for case in failures):
        verdict += " Only half precision does: a kernel is wrong, or this model needs trainer.precision=32."
    if job.model.loss.reduction == "micro_batch_mean":
        # It fails even if this batch happens to hide it, as equally long samples do.
        verdict += " model.loss.reduction=micro_batch_mean depends on micro_batch_size: use per_sample or per_token."
    if verdict:
        raise IsotronError(verdict.strip())
    output.print(f"All {len(rows)} steps agree within {limits}.")
