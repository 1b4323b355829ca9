"""The work of `isotron verify`: one step under each split, compared with the plainest."""

import gc
import json
import logging
import tempfile
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil
import torch
from rich.table import Table
from safetensors.torch import load_file

from isotron.commands.console import configure_console, output
from isotron.commands.jobs import build_model, muted
from isotron.commands.ranks import run_on_ranks
from isotron.configs.job import Job, parse_job
from isotron.convert.tensors import write_tensors
from isotron.engine.cluster import Cluster
from isotron.errors import IsotronError
from isotron.training.probe import GradientProbe, relative_error
from isotron.training.splits import Case, candidate_cases
from isotron.training.trainer import bare_trainer

LOSS_TOLERANCE = GRADIENT_TOLERANCE = 1e-5
PRETRAINED_GRADIENT_TOLERANCE = 1e-4
_MOST_CPU_RANKS = 4

logger = logging.getLogger("isotron")


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    gradient_error: float


def compare_splits(job: Job) -> None:
    plain_job = parse_job(Case().apply(job.values))
    cluster = Cluster.resolve(plain_job.trainer)
    model = build_model(plain_job, bare_trainer(plain_job.trainer))
    model._feed.prepare("fit")
    if model._feed.training.batch(0).is_empty:
        raise IsotronError("The first batch is fully masked, so it would prove nothing. Change model.seed.")
    architecture, is_first_rank = model._blueprint.architecture, model.trainer.is_global_zero
    if job.model.data.is_built_in and is_first_rank:
        logger.warning("No data file is named, so this run uses a small built-in data set.")

    cases, skipped = [], {}
    for case in candidate_cases(job, architecture):
        if cluster.launcher and cluster.world_size % case.settings.ranks_per_replica == 0:
            case = replace(case, ranks=cluster.world_size)  # Data parallelism takes the rest of what was started.
        if reason := next(case.settings.misfits(architecture), None) or _too_many_ranks(case, job, cluster):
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
                logger.info(f"Taking {len(numbered)} steps on {ranks} rank{'s' * (ranks > 1)}.")
            if ranks == cluster.world_size:
                run_cases(job.values, numbered, scratch)
            elif run_on_ranks(run_cases, ranks, job.values, numbered, scratch):
                raise IsotronError("A signal came before there was a result.")
        for path in Path(scratch).glob("*.json"):
            outcomes[int(path.stem)] = Outcome(**json.loads(path.read_text()))
    if is_first_rank:
        _report(job, [(cases[number], outcomes[number]) for number in sorted(outcomes)], skipped)


def run_cases(values: dict[str, Any], numbered_cases: list[tuple[int, dict[str, Any]]], scratch: str) -> None:
    """On each rank. Case 0 leaves its gradient in `scratch`, and every case its outcome."""
    configure_console()
    reference = Path(scratch) / "reference.safetensors"
    for number, case in numbered_cases:
        job, probe = parse_job(Case(**case).apply(values)), GradientProbe()
        trainer = bare_trainer(job.trainer, [probe])
        with muted():
            trainer.fit(build_model(job, trainer))
        if trainer.is_global_zero:
            step = probe.steps.pop()
            if number == 0:
                write_tensors(step.gradient, reference)
            outcome = Outcome(step.loss, step.grad_norm, relative_error(step.gradient, load_file(reference)))
            reference.with_name(f"{number}.json").write_text(json.dumps(asdict(outcome)))
            del step
        del trainer, probe
        gc.collect()  # A model and its trainer refer to each other, and the next model needs the room.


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
    needed, free = ranks * (6 * model_size + 2**30), psutil.virtual_memory().available
    if cluster.accelerator == "cuda" or needed <= free:
        return None
    return f"{ranks} ranks may need {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} are free."


def _report(job: Job, rows: list[tuple[Case, Outcome]], skipped: dict[str, str]) -> None:
    tolerance = PRETRAINED_GRADIENT_TOLERANCE if job.model.restore_from_path else GRADIENT_TOLERANCE
    table = Table("layout", "micro-batch", "rows", "loss", "grad norm", "grad error", "", box=None, pad_edge=False)
    plainest, failures = rows[0][1], 0
    for case, outcome in rows:
        agrees = abs(outcome.loss - plainest.loss) <= LOSS_TOLERANCE * abs(plainest.loss)
        agrees &= abs(outcome.grad_norm - plainest.grad_norm) <= tolerance * plainest.grad_norm
        agrees &= outcome.gradient_error <= tolerance
        failures += not agrees
        numbers = f"{outcome.loss:.6f}", f"{outcome.grad_norm:.6f}", f"{outcome.gradient_error:.1e}"
        form = "packed" if case.packed else "padded"
        table.add_row(case.parallelism, str(case.micro_batch_size), form, *numbers, "ok" if agrees else "DIFFERS")
    output.width = max(output.width, 100)
    output.print(table)
    for layout, reason in skipped.items():
        output.print(f"Skipped {layout}: {reason}")

    limits = f"{LOSS_TOLERANCE:.0e} in loss and {tolerance:.0e} in gradient"
    verdict = f"{failures} of {len(rows)} steps differ from the first by more than {limits}." if failures else ""
    if job.model.loss.reduction == "micro_batch_mean":
        # It fails even if this batch happens to hide it, as equally long samples do.
        verdict += " model.loss.reduction=micro_batch_mean depends on micro_batch_size: use per_sample or per_token."
    if verdict:
        raise IsotronError(verdict.strip())
    output.print(f"All {len(rows)} steps agree within {limits}.")
