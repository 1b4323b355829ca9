"""Reads a run's curves for signs that training made the model worse, or could not teach it anything."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from statistics import fmean

from isotron.training.story.history import TRAINING_LOSS, Curve, first_value, last_value, up_to
from isotron.training.story.summary import Summary
from isotron.training.story.text import number

_LEAST_RISE = 0.05
"""The least rise of the validation loss that counts, as a share of its lowest value."""
_LEAST_RISE_IN_NATS = 0.02
_LARGE_RISE = 0.5
_LARGE_RISE_IN_NATS = 0.1
_LEAST_FALL_OF_SCORE = 0.02
_VALIDATIONS_BEFORE = 8
_NOISE_MULTIPLE = 3
_MOST_NOISE_IN_NATS = 0.25
_SCORES = ("f1", "spearman", "mrr", "accuracy", "rouge", "token_f1", "exact_string_match")
"""The metrics that can overrule the loss, of which a run's first counts. A higher value of each is better."""
_KEEP_BEST = "exp_manager.checkpoint_callback_params.save_best_model=true"


def curve_warnings(curves: Mapping[str, Curve], summary: Summary, embeds: bool) -> Iterator[str]:
    """Judge the curves up to the step that the model holds. A run that went back to its best step needs no warning."""
    losses, norms = (curves.get(name, {}).values() for name in (TRAINING_LOSS, "grad_norm"))
    if embeds and losses and not any([*losses, *norms]):
        yield (
            "No query had a negative, so the loss was always 0 and the model learnt nothing. A query's negatives are "
            "the wrong documents of its batch. Raise model.global_batch_size, add a field of negatives, or check "
            "that the rows do not all share one query or one document."
        )
    step = summary.last.step if summary.model_step is None else summary.model_step
    held = {name: up_to(curve, step) for name, curve in curves.items() if name.startswith("val_")}
    if (lowest := step_before_decline(held)) is not None:
        yield _decline(held["val_loss"], curves.get(TRAINING_LOSS, {}), lowest, summary)


def step_before_decline(curves: Mapping[str, Curve]) -> int | None:
    """Return the step with the lowest validation loss, if the model has clearly become worse since."""
    loss = curves.get("val_loss")
    if not loss:
        return None
    lowest = min(reversed(loss), key=loss.__getitem__)
    if not _rises_beyond_noise(loss, lowest):
        return None
    score = next((curves[name] for each in _SCORES if lowest in curves.get(name := f"val_{each}", ())), None)
    samples = last_value(curves["val_samples"]) if curves.get("val_samples") else math.inf
    return lowest if score is None or _score_agrees(score, loss, lowest, samples) else None


def _rises_beyond_noise(loss: Curve, lowest: int) -> bool:
    """Tell whether the loss ends well above its minimum, and by more than it moves against its trend."""
    before = [value for step, value in loss.items() if step <= lowest][-_VALIDATIONS_BEFORE - 1 :]
    after = [value for step, value in loss.items() if step > lowest]
    if not after:
        return False
    noise = max([0, *(b - a for a, b in pairwise(before)), *(a - b for a, b in pairwise(after))])
    # The minimum of many noisy values is itself an outlier, so a longer rise is measured from its neighbour.
    floor = min([after[0], *before[-2:-1]]) if len(after) > 2 else loss[lowest]
    noisy = min(_NOISE_MULTIPLE * noise, max(_LARGE_RISE * abs(floor), _MOST_NOISE_IN_NATS))
    margin = max(_LEAST_RISE * abs(floor), _LEAST_RISE_IN_NATS, noisy)
    is_confirmed = len(after) > 1 and after[-2] - floor > margin
    return after[-1] - floor > margin * (1 if is_confirmed else _NOISE_MULTIPLE)


def _score_agrees(score: Curve, loss: Curve, lowest: int, samples: float) -> bool:
    """Tell whether the task's score also shows a decline.

    A classifier's loss often rises while its answers still improve, because it grows surer of its few mistakes.
    """
    *earlier, last = score.values()
    peak = max(earlier, default=last)
    standard_error = math.sqrt(max(last * (1 - last), 1 / samples) / samples)
    if peak - last > max(2 * standard_error, _LEAST_FALL_OF_SCORE):
        return True

    def is_far_above(value: float) -> bool:
        return last_value(loss) - value > max(_LARGE_RISE * abs(value), _LARGE_RISE_IN_NATS)

    has_stalled = last <= score[lowest] or (last <= peak and is_far_above(first_value(loss)))
    return has_stalled and is_far_above(loss[lowest])


def _decline(loss: Curve, training: Curve, lowest: int, summary: Summary) -> str:
    low, high = number(loss[lowest]), number(last_value(loss))
    rise = f"val_loss rose from {low} at step {lowest} to {high} at step {max(loss)}"
    if len(training) < 2:
        return f"The model got worse: {rise}. Lower model.optim.lr."
    if not _kept_falling(training, lowest):
        return f"The model got worse: {rise}, and the training loss did not fall either. Lower model.optim.lr."
    if lowest == 0:
        return (
            f"The run overfitted: {rise}, while the training loss fell. No validated step beats the starting model. "
            "Add data, lower model.optim.lr, or check that the validation samples are like the training samples."
        )
    advice = f"Train for about {lowest} steps, or on more data."
    if (best := summary.earlier_best) and best.checkpoint and best.step != summary.model_step:
        advice = f"To make step {best.step} the model, run the same command with {_KEEP_BEST}. Or train on more data."
    return f"The run overfitted: {rise}, while the training loss fell. {advice}"


def _kept_falling(training: Curve, step: int) -> bool:
    """Compare the training loss at the end with that around `step`, each as a mean over a fifth of the run."""
    steps, values = list(training), list(training.values())
    width = max(len(values) // 5, 1)
    start = max(sum(each <= step for each in steps) - width, 0)
    return fmean(values[-width:]) <= fmean(values[start : start + width])
