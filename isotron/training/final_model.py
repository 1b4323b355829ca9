"""Chooses the weights of a run's final model, and writes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from isotron.checkpoint.retention import best_of_each_validation_set
from isotron.checkpoint.save_load import check_checkpoint, load_weights
from isotron.configs.trainer import MonitorConfig
from isotron.convert.spares import keep_earlier_model
from isotron.runs.folder import RunFolder
from isotron.training.metrics import Evaluation
from isotron.training.runtime import Runtime
from isotron.training.start import Start
from isotron.training.world import World


@dataclass(frozen=True)
class KeptStep:
    """The best step of a run, and its score."""

    step: int
    monitor: str
    value: float


def may_have_lost_best_step(folder: RunFolder) -> bool:
    """Tell whether the run's model may be better than all of its checkpoints, because one of them was damaged."""
    return folder.model.exists() and any(folder.checkpoints.glob("damaged-*"))


def restore_best_step(
    runtime: Runtime, world: World, folder: Path, ranking: MonitorConfig, must_hurry: Callable[[], bool]
) -> KeptStep | None:
    """Load the best of the checkpoints in `folder`, if any has a score. All ranks call this together.

    The best step on earlier validation data is scored again on the current data, so that it can compete.
    """
    monitor, current = ranking.monitor, runtime.data.validation_fingerprint
    stored: dict[Path, KeptStep] = {}
    scores: dict[Path, KeptStep] = {}
    for path in world.on_first_rank(lambda: best_of_each_validation_set(folder, ranking)):
        manifest = check_checkpoint(path, world.waiting)
        kept = stored[path] = KeptStep(manifest.global_step, monitor, manifest.metrics[monitor])
        if manifest.scored_on == current or monitor.startswith(("train_", "reduced_")):
            scores[path] = kept
        elif math.isnan(value := _score_again(runtime, path, monitor, must_hurry)):
            runtime.warn(f"{path} is the best on other validation data, and has not been compared with the rest.")
        else:
            scores[path] = replace(kept, value=value)
            runtime.inform(f"On the current validation data, step {kept.step} has {monitor} {value:.4f}.")
    if not stored:
        return None
    scores = scores or dict([next(iter(stored.items()))])  # If none is comparable, take the best on the latest data.
    best = (max if ranking.direction == "max" else min)(scores, key=lambda path: scores[path].value)
    load_weights(best, runtime.engine, runtime.optimizer)
    if scores[best].step != runtime.trainer.global_step:
        runtime.inform(f"Restored the weights of step {scores[best].step}, the best by {monitor}.")
    return scores[best]


def write_final_model(folder: Path, runtime: Runtime, world: World, start: Start, kept: KeptStep | None) -> None:
    """Write the current weights to `folder`, and keep any different model that is there under another name."""
    has_model = world.on_first_rank(folder.exists)
    is_from_earlier_start = (kept.step if kept else runtime.trainer.global_step) <= start.step
    is_same = has_model and is_from_earlier_start and runtime.is_saved_in(folder)
    if has_model and not is_same:
        earlier = world.on_first_rank(lambda: keep_earlier_model(folder))
        runtime.inform(f"The run's earlier model is kept as {earlier}.")
    # A finished run may still lack its model after a kill. An identical one stays, since adapters know it by its files.
    if start.has_work or not is_same:
        model: Any = runtime.trainer.lightning_module
        model.save_to(folder)  # A user's subclass may override this.


def _score_again(runtime: Runtime, checkpoint: Path, monitor: str, must_hurry: Callable[[], bool]) -> float:
    """Score a checkpoint on the current data. Return NaN after a signal, or for a generated or user-defined metric."""
    task, validation = runtime.spec.task, runtime.data.evaluation("validation")
    names = tuple(f"val_{name}" for name in task.validation_metric_names(runtime.spec.architecture))
    if validation is None or not monitor.startswith(names):
        return math.nan

    load_weights(checkpoint, runtime.engine, runtime.optimizer)
    evaluation = Evaluation(task, "val", validation.dropped)
    for batch in map(validation.batch, validation.indices()):
        if runtime.any_rank(must_hurry()):
            return math.nan
        evaluation.add(batch.dataset_name, runtime.evaluate(task.make_batch(runtime.engine, batch, None)))
    return evaluation.metrics().get(monitor, math.nan)
