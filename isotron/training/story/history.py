"""A run's logged metrics as curves, and the choice of those that tell how well it did."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

Curve = dict[int, float]
"""A metric's values by step, in ascending order of steps."""

TRAINING_LOSS = "reduced_train_loss"
_NO_RESULT = re.compile(r"[a-z]+_(loss|token_loss|tokens|(masked_|dropped_)?samples|logps_chosen|logps_rejected)")
_LARGEST_EXPONENT = 700


def curves_of(rows: Iterable[Mapping[str, Any]], with_perplexity: bool = False) -> dict[str, Curve]:
    """Turn the rows of metrics.jsonl into a curve for each metric. Perplexity is derived from the loss per token."""
    curves: dict[str, Curve] = defaultdict(dict)
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value) and name != "global_step":
                curves[name][row["global_step"]] = value
    for split in ("val", "test") if with_perplexity else ():
        for step, loss in curves.get(f"{split}_token_loss", {}).items():
            curves[f"{split}_perplexity"][step] = math.exp(min(loss, _LARGEST_EXPONENT))
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def task_metrics(names: Collection[str], split: str, files: Collection[str] = ()) -> list[str]:
    """Choose the metrics of `split` that belong to the task or the objective.

    That leaves out the loss, counts of samples, and the metrics of each one of several `files`.
    """
    of_one_file = {f"{name}_{file}" for name in names for file in files} if len(files) > 1 else set()
    own = (name for name in names if name.startswith(f"{split}_") and name not in of_one_file)
    return [name for name in own if not _NO_RESULT.fullmatch(name)]


def first_value(curve: Curve) -> float:
    return next(iter(curve.values()))


def last_value(curve: Curve) -> float:
    return next(reversed(curve.values()))


def up_to(curve: Curve, last_step: int) -> Curve:
    return {step: value for step, value in curve.items() if step <= last_step}
