"""Finds the best step of a run and restores its weights, also where the validation data has changed on the way."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from isotron.checkpoint.retention import best_of_each_validation_set
from isotron.checkpoint.save_load import check_checkpoint, load_weights
from isotron.configs.trainer import MonitorConfig
from isotron.parallel.groups import on_first_rank
from isotron.training.evaluation import Evaluation
from isotron.training.runtime import Runtime

logger = logging.getLogger("isotron")


@dataclass(frozen=True)
class KeptStep:
    """The best step of a run, where that is what its model holds."""

    step: int
    monitor: str
    value: float


def restore_best_step(
    runtime: Runtime, folder: Path, ranking: MonitorConfig, must_hurry: Callable[[], bool]
) -> KeptStep | None:
    """Load the best of the checkpoints in `folder`, if any has a score. All ranks call this together.

    The best step on earlier validation data is scored again on the current data, so that it can compete.
    """
    world, monitor = runtime.strategy.waiting, ranking.monitor
    current = runtime.data.validation_fingerprint
    stored: dict[Path, KeptStep] = {}
    scores: dict[Path, KeptStep] = {}
    for path in on_first_rank(lambda: best_of_each_validation_set(folder, ranking), world):
        manifest = check_checkpoint(path, world)
        kept = stored[path] = KeptStep(manifest.global_step, monitor, manifest.metrics[monitor])
        if manifest.scored_on == current or monitor.startswith(("train_", "reduced_")):
            scores[path] = kept
        elif math.isnan(value := _score_again(runtime, path, monitor, must_hurry)):
            runtime.warn(f"{path} is the best on other validation data, and has not been compared with the rest.")
        else:
            scores[path] = replace(kept, value=value)
            if runtime.strategy.is_global_zero:
                logger.info(f"On the current validation data, step {kept.step} has {monitor} {value:.4f}.")
    if not stored:
        return None
    scores = scores or dict([next(iter(stored.items()))])  # Failing all else, the best on the latest data will do.
    best = (max if ranking.direction == "max" else min)(scores, key=lambda path: scores[path].value)
    load_weights(best, runtime.engine, runtime.optimizer)
    return scores[best]


def _score_again(runtime: Runtime, checkpoint: Path, monitor: str, must_hurry: Callable[[], bool]) -> float:
    """Return NaN after a signal, and for a metric that takes generated answers or code of the user's."""
    task, validation = runtime.spec.task, runtime.data.evaluation("validation")
    names = tuple(f"val_{name}" for name in task.validation_metric_names(runtime.spec.architecture))
    if validation is None or not monitor.startswith(names):
        return math.nan

    load_weights(checkpoint, runtime.engine, runtime.optimizer)
    evaluation = Evaluation(task, "val", validation.dropped)
    for batch in map(validation.batch, validation.indices()):
        if runtime.strategy.any_rank(must_hurry()):
            return math.nan
        evaluation.add(batch.dataset_name, runtime.evaluate(batch))
    return evaluation.metrics().get(monitor, math.nan)
