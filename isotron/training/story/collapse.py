"""Detects a classifier or a tagger that gives nearly every sample the same answer, although the labels vary."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotron.errors import first_few
from isotron.tasks.classify import MANY_LABELS, REGRESSION, problem_type_of
from isotron.tasks.labelled_task import LabelledTask
from isotron.tasks.tag import TagTask
from isotron.training.story.classes import class_results, label_names
from isotron.training.story.scored_set import ScoredSet
from isotron.training.story.text import shortened

_FEWEST_EXCEPTIONS = 5
"""The fewest samples with other labels that can show a collapse. A good model may miss fewer by chance."""
_FEWEST_OF_A_MISSED_CLASS = 3
_MOST_OTHER_ANSWERS = 0.1
_MOST_ANSWERS_PER_EXCEPTION = 0.15
_LEAST_SPREAD = 0.1
"""The standard deviation of a regression's outputs, as a share of its labels'."""
_LARGEST_USUAL_LABEL = 10
_LONGEST_NAME = 60


class Dominant(NamedTuple):
    """An answer, with the number of times that it is given and that it is right."""

    answer: int | bytes
    given: int
    wanted: int
    total: int


def dominant_answer(predicted: Sequence[int | bytes], wanted: Sequence[int | bytes]) -> Dominant | None:
    """Return the answer that a model has collapsed to, if any.

    A good model on unbalanced data also gives one answer nearly always, but gives the others as often as they occur.
    """
    ((answer, given),) = Counter(predicted).most_common(1)
    total, right = len(wanted), wanted.count(answer)
    others, exceptions = total - given, total - right
    limit = min(_MOST_OTHER_ANSWERS * total, _MOST_ANSWERS_PER_EXCEPTION * exceptions)
    return Dominant(answer, given, right, total) if exceptions >= _FEWEST_EXCEPTIONS and others <= limit else None


def collapse_warning(task: LabelledTask, scored: ScoredSet, learning_rate: float | None) -> str | None:
    """Describe the collapse, if there is one. `learning_rate` is None if the model was only scored."""
    labels, problem_type = task.chosen_head.labels, problem_type_of(task.chosen_head)
    name, unit = ("tagger", "words") if isinstance(task, TagTask) else ("classifier", "samples")
    rate = "" if learning_rate is None else f", now {learning_rate:g}"
    advice = (
        f"Train it for more steps, or change model.optim.lr{rate}: too low a rate learns slowly, and too high a rate "
        "wipes out what the model knew."
    )
    if name == "classifier" and problem_type == REGRESSION:
        return _constant_outputs(scored, advice)

    if name == "classifier" and problem_type == MANY_LABELS:
        found = dominant_answer(*([rows[side].tobytes() for rows in scored.outputs] for side in (0, 1)))
    else:
        found = dominant_answer(*torch.cat(scored.outputs).T.tolist())
    if found is None:
        return None
    answer = found.answer
    names = label_names(np.frombuffer(answer, np.uint8), labels) if isinstance(answer, bytes) else [labels[answer]]
    shown = first_few([repr(shortened(each, _LONGEST_NAME)) for each in names]) or "no label"
    count = f"all {found.total:,}" if found.given == found.total else f"{found.given:,} of {found.total:,}"
    is_unbalanced = found.wanted > 2 / 3 * found.total or not names
    if is_unbalanced and not task.config.loss.class_weights:
        advice += " The labels are unbalanced, so model.loss.class_weights=balanced may help too."
    return (
        f"The {name} has collapsed: it answers {shown} for {count} {scored.split} {unit}, which is right for "
        f"{found.wanted / found.total:.0%}. {advice}"
    )


def missed_classes_warning(task: LabelledTask, scored: ScoredSet) -> str | None:
    """Name the classes that the model never predicts, although the labels have each of them several times."""
    results = class_results(task, scored.outputs)
    missed = [
        f"{shortened(each.name, _LONGEST_NAME)!r} ({each.support:,} times)"
        for each in (results.classes if results else ())
        if each.precision is None and each.support >= _FEWEST_OF_A_MISSED_CLASS
    ]
    if not missed:
        return None
    return (
        f"The model never predicts some of what the {scored.split} labels have: {first_few(missed)}. "
        "Train it for more steps, or on more such samples."
    )


def _constant_outputs(scored: ScoredSet, advice: str) -> str | None:
    """Describe a regression all of whose outputs vary far less than their labels."""
    predicted, wanted = torch.cat(scored.outputs).double().unbind(1)
    pairs = [(own[~labels.isnan()], labels[~labels.isnan()]) for own, labels in zip(predicted.T, wanted.T, strict=True)]
    varying = [(own, labels) for own, labels in pairs if _exceptions(labels) >= _FEWEST_EXCEPTIONS]
    if not varying or any(own.std() >= _LEAST_SPREAD * labels.std() for own, labels in varying):
        return None
    own, labels = varying[0]
    if labels.abs().mean() > _LARGEST_USUAL_LABEL:
        advice = "A new head starts near 0 and moves slowly, so scale the labels to a mean of 0 and a spread of 1."
    return (
        f"The model has collapsed: it answers about {own.mean():.3g} for all {len(own):,} {scored.split} samples, "
        f"whose labels range from {labels.min():g} to {labels.max():g}. {advice}"
    )


def _exceptions(labels: Tensor) -> int:
    """Count the labels that differ from the commonest."""
    return len(labels) - max(labels.unique(return_counts=True)[1].tolist(), default=0)
