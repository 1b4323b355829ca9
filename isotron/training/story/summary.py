"""The result of a training run: how it ended, how its metrics moved, and where its weights are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import median

from lightning.pytorch import Trainer

from isotron.checkpoint.retention import best_first, list_checkpoints
from isotron.configs.trainer import CheckpointConfig
from isotron.convert.checkpoint.manifest import Manifest
from isotron.runs.folder import RunFolder
from isotron.training.callbacks.monitors import final_model_ranking, reason_for_stopping
from isotron.training.runtime import Runtime
from isotron.training.saving import KeptStep
from isotron.training.story.history import TRAINING_LOSS, Curve, first_value, last_value, task_metrics
from isotron.training.story.text import number

_NAME_WIDTH = 18


@dataclass(frozen=True)
class ScoredStep:
    """A step, with its value of the monitored metric and its checkpoint, where it has them."""

    step: int
    monitor: str
    score: float | None
    checkpoint: Path | None

    def __str__(self) -> str:
        score = "" if self.score is None else f", {self.monitor} {number(self.score)}"
        return f"step {self.step}{score}, {self.checkpoint or 'not kept as a checkpoint'}"


@dataclass(frozen=True)
class Summary:
    headline: str
    metrics: Mapping[str, Curve]
    """The losses and the task's own metrics."""
    tokens_per_second: float | None
    best: ScoredStep | None
    """The best of the trained steps."""
    better_start: float | None
    """The starting weights' value of the monitored metric, if it beats that of every trained step."""
    last: ScoredStep
    model: Path
    model_step: int | None
    """The step whose weights `model` holds, or None if the run was interrupted and has not written it."""

    @property
    def earlier_best(self) -> ScoredStep | None:
        """The best step, unless that is the last one."""
        return self.best if self.best and self.best.step != self.last.step else None

    @property
    def best_step(self) -> int | None:
        """The best of all steps, which is 0 if training never improved on the starting weights."""
        if self.better_start is not None:
            return 0
        return self.best.step if self.best else None

    def places(self) -> Iterator[tuple[str, str]]:
        """Say where the best, the last and the final weights are."""
        best = "best"
        if self.better_start is not None:
            score = f"{self.last.monitor} {number(self.better_start)}"
            yield best, f"step 0, {score}, the starting weights. Training never improved this metric."
            best = "best trained"
        if self.earlier_best:
            yield best, str(self.earlier_best)
        is_last_best = self.best_step == self.last.step
        if self.best or self.last.checkpoint:
            yield "best and last" if is_last_best else "last", str(self.last)
        if self.model_step is not None:
            which = "last" if self.model_step == self.last.step else best
            yield "model", f"{self.model} (the {which} step)" if self.best and not is_last_best else str(self.model)

    def lines(self, files: Sequence[tuple[str, Path]]) -> list[str]:
        """Format the summary for a terminal. `files` are the run's other results, each with a name."""
        rows = [(name, self._change(name)) for name in self.metrics]
        if self.tokens_per_second is not None:
            rows.append(("tokens_per_second", f"{self.tokens_per_second:,.0f} (median)"))
        rows += [*self.places(), *((name, str(path)) for name, path in files)]
        width = max([_NAME_WIDTH, *(len(name) for name, _ in rows)])
        return [self.headline, *(f"  {name:{width}}  {text}" for name, text in rows)]

    def _change(self, name: str) -> str:
        curve, best = self.metrics[name], self.earlier_best
        ends = [first_value(curve), last_value(curve)][: len(curve)]
        change = " -> ".join(map(number, ends))
        if best and best.step in curve and name.startswith("val_"):
            return f"{change}  ({number(curve[best.step])} at step {best.step})"
        return change


def summarise(
    runtime: Runtime,
    folder: RunFolder,
    curves: Mapping[str, Curve],
    headline: str,
    kept: KeptStep | None,
    has_model: bool,
) -> Summary:
    """Summarise the whole run, including the steps before it was last resumed."""
    validation = runtime.data.evaluation("validation")
    own = task_metrics(curves, "val", validation.dropped) if validation else task_metrics(curves, "train")
    names = [name for name in (TRAINING_LOSS, "val_loss", *own) if name in curves]
    speeds = curves.get("tokens_per_second")
    saving = runtime.job.exp_manager.checkpoint_callback_params
    ranking = final_model_ranking(runtime.trainer, saving) or saving
    best, last = _best_and_last(runtime, folder, curves, ranking, kept)
    return Summary(
        headline=headline,
        metrics={name: curves[name] for name in names},
        tokens_per_second=median(speeds.values()) if speeds else None,
        best=best,
        better_start=_better_start(curves, ranking, best),
        last=last,
        model=folder.model,
        model_step=(kept or last).step if has_model else None,
    )


def headline(trainer: Trainer, is_interrupted: bool, elapsed: timedelta | None) -> str:
    """Say how training ended. `elapsed` is None for a run that had ended before this job began."""
    step, steps = trainer.global_step, trainer.max_steps
    after = "" if elapsed is None else f" after {elapsed}"
    if is_interrupted:
        return f"Stopped at step {step} of {steps}. Run the same command to resume."
    if step >= steps:
        return f"Finished at step {step}{after}."
    if elapsed is None:
        return f"Stopped early at step {step} of {steps}."
    reason = reason_for_stopping(trainer) or "a callback asked for it"
    return f"Stopped early at step {step} of {steps}{after}: {reason}."


def _better_start(curves: Mapping[str, Curve], ranking: CheckpointConfig, best: ScoredStep | None) -> float | None:
    start = curves.get(ranking.monitor, {}).get(0)
    if start is None or best is None or best.score is None:
        return None
    return start if (start > best.score if ranking.direction == "max" else start < best.score) else None


def _best_and_last(
    runtime: Runtime, folder: RunFolder, curves: Mapping[str, Curve], ranking: CheckpointConfig, kept: KeptStep | None
) -> tuple[ScoredStep | None, ScoredStep]:
    scores = curves.get(ranking.monitor, {})
    checkpoints = {int(path.name.removeprefix("step-")): path for path in list_checkpoints(folder.checkpoints)}

    def scored(step: int, score: float | None = None) -> ScoredStep:
        return ScoredStep(step, ranking.monitor, scores.get(step, score), checkpoints.get(step))

    last = scored(runtime.trainer.global_step)
    if kept:
        return ScoredStep(kept.step, kept.monitor, kept.value, checkpoints.get(kept.step)), last
    keeps_best = runtime.job.exp_manager.create_checkpoint_callback and ranking.save_top_k != 0
    for path in best_first(folder.checkpoints, ranking)[:1] if keeps_best else ():
        manifest = Manifest.read(path)
        return scored(manifest.global_step, manifest.metrics[ranking.monitor]), last
    # As among checkpoints, the starting weights do not compete, and the later of two equal steps wins.
    steps = [step for step in reversed(scores) if step > 0 and step in curves.get("val_loss", ())]
    pick = max if ranking.direction == "max" else min
    return scored(pick(steps, key=scores.__getitem__)) if steps else None, last
