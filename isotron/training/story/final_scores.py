"""Scores the final weights once more, where the run's last validation does not describe them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from isotron.data.batching.global_batch import GlobalBatch
from isotron.errors import IsotronError
from isotron.tasks.labelled_task import LabelledTask
from isotron.training.runtime import Runtime
from isotron.training.story.scored_set import ScoredSet

_TRAINING_SAMPLES_CHECKED = 1000


class ScoringStoppedError(IsotronError):
    """Raised on all ranks together, after a signal or at the run's time limit."""


def score_final_model(
    runtime: Runtime, step: int, latest: ScoredSet | None, gives_up: Callable[[], bool]
) -> ScoredSet | None:
    """Return the results of the current weights, which are those of `step`. All ranks call this together.

    Without validation data, a classifier or a tagger is scored on some training batches, which would show a collapse.
    """
    if latest is not None and latest.step == step:
        return latest
    if validation := runtime.data.evaluation("validation"):
        scored = ScoredSet(runtime, "validation", step)
        return _score(runtime, scored, map(validation.batch, validation.indices()), gives_up)
    if not isinstance(runtime.spec.task, LabelledTask):
        return None
    training = runtime.data.training
    count = min(math.ceil(_TRAINING_SAMPLES_CHECKED / runtime.config.global_batch_size), len(training), step)
    indices = np.linspace(0, len(training) - 1, count).round().astype(int).tolist()  # The file may be sorted by label.
    batches = (replace(training.batch(index), is_for_evaluation=True) for index in indices)
    return _score(runtime, ScoredSet(runtime, "training", step), batches, gives_up)


def _score(
    runtime: Runtime, scored: ScoredSet, batches: Iterable[GlobalBatch], gives_up: Callable[[], bool]
) -> ScoredSet:
    for batch in batches:
        if runtime.any_rank(gives_up()):
            raise ScoringStoppedError("the run was told to stop. Run the same command to write it.")
        if not batch.is_empty or scored.split != "training":
            made = runtime.spec.task.make_batch(runtime.engine, batch, None)
            scored.add(made, runtime.evaluate(made))
    return scored
