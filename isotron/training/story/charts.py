"""Lays out a run's curves for the report. Positions are percentages of the plot, so a chart fits any width."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isotron.training.story.history import TRAINING_LOSS, Curve

_MOST_POINTS = 240
_MOST_DOTS = 30
_MOST_LINES = 5
_MOST_OTHER_CHARTS = 8
_LARGEST = 1e100
_LOG_SCALE_ABOVE = 25
"""A loss or a norm gets a logarithmic axis if its maximum is this many times its median."""


class Tick(NamedTuple):
    position: float
    label: str


class Dot(NamedTuple):
    x: float
    y: float
    step: int
    value: float


@dataclass(frozen=True)
class Line:
    name: str
    points: str
    band: str
    """The outline of the lowest and highest values, where each point is the mean of several steps."""
    dots: list[Dot]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    best: Tick | None


def charts(curves: Mapping[str, Curve], task_metrics: Sequence[str], best_step: int | None) -> list[Chart]:
    """Chart the losses, the task's metrics, the learning rate and the gradient norm. Scores share a chart."""
    names = [name for name in task_metrics if not name.endswith("_perplexity")]  # It repeats the loss.
    shares = [name for name in names if _is_share(name, curves[name])][:_MOST_LINES]
    rewards = [name for name in names if "_rewards_" in name]
    others = [name for name in names if name not in (*shares, *rewards)][:_MOST_OTHER_CHARTS]
    groups = {"Loss": [TRAINING_LOSS, "val_loss"], "Scores": shares, "Rewards": rewards}
    groups |= {name: [name] for name in others} | {"Learning rate": ["lr"], "Gradient norm": ["grad_norm"]}
    last_step = max((max(curve) for curve in curves.values()), default=0)
    return [
        _chart(title, present, last_step, best_step, may_be_log=title in ("Loss", "Gradient norm"))
        for title, group in groups.items()
        if (present := {name: curves[name] for name in group if name in curves})
    ]


def _is_share(name: str, curve: Curve) -> bool:
    return "_rewards_" not in name and not name.endswith(("_loss", "_kl")) and max(map(abs, curve.values())) <= 1


class _Axis:
    """Maps values to percentages, between round ticks."""

    def __init__(self, values: np.ndarray, is_log: bool) -> None:
        self._is_log = is_log
        low, high = self._scaled(np.array([values.min(), values.max()])).tolist()
        if high - low <= max(1e-6 * abs(high), 1 / _LARGEST):
            margin = max(abs(high) / 10, 1 / _LARGEST) if high else 1
            low, high = low - margin, high + margin
        spacing = math.ceil((high - low) / 5) if is_log else _round_spacing(high - low)
        self._ticks = spacing * np.arange(math.floor(low / spacing), math.ceil(high / spacing) + 1.0)

    def positions(self, values: np.ndarray) -> np.ndarray:
        """Return the distances from the top."""
        return np.interp(self._scaled(values), self._ticks[[0, -1]], [100, 0]).round(2)

    def ticks(self) -> list[Tick]:
        values = 10**self._ticks if self._is_log else self._ticks
        return [Tick(*each) for each in zip(self.positions(values).tolist(), map("{:g}".format, values), strict=True)]

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return np.log10(values) if self._is_log else values


def _round_spacing(span: float) -> float:
    """Choose 1, 2 or 5 times a power of ten, so that `span` has at most five intervals."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * power for factor in (1, 2, 5, 10) if span / (factor * power) <= 5)


def _chart(title: str, curves: Mapping[str, Curve], last_step: int, best_step: int | None, may_be_log: bool) -> Chart:
    series = {
        name: (np.fromiter(curve, float), np.fromiter(curve.values(), float).clip(-_LARGEST, _LARGEST))
        for name, curve in curves.items()
    }
    values = np.concatenate([own for _, own in series.values()])
    is_log = may_be_log and values.min() > 1 / _LARGEST and values.max() > _LOG_SCALE_ABOVE * np.median(values)
    axis, width = _Axis(values, is_log), max(last_step, 1)
    spacing = max(round(_round_spacing(width)), 1)
    x_ticks = [Tick(round(100 * step / width, 2), _short_count(step)) for step in range(0, width + 1, spacing)]
    best = None if best_step is None else Tick(round(100 * best_step / width, 2), f"best, step {best_step:,}")
    lines = [_line(name, steps, own, axis, width) for name, (steps, own) in series.items()]
    return Chart(f"{title} (log scale)" if is_log else title, lines, x_ticks, axis.ticks(), best)


def _line(name: str, steps: np.ndarray, values: np.ndarray, axis: _Axis, width: int) -> Line:
    """Draw a long curve as the means of equal stretches, inside a band that keeps its spikes."""
    starts = np.arange(0, len(steps), math.ceil(len(steps) / _MOST_POINTS))
    sizes = np.diff(starts, append=len(steps))
    x = (100 * np.add.reduceat(steps, starts) / sizes / width).round(2)
    y = axis.positions(np.add.reduceat(values, starts) / sizes)
    band = []
    if len(starts) < len(steps):
        lows, highs = (axis.positions(extreme.reduceat(values, starts)) for extreme in (np.minimum, np.maximum))
        band = [*_points(x, highs), *_points(x[::-1], lows[::-1])]
    has_dots = len(steps) == 1 or (len(steps) <= _MOST_DOTS and name.startswith("val_"))
    dots = list(map(Dot, x.tolist(), y.tolist(), map(int, steps), values.tolist())) if has_dots else []
    return Line(name, " ".join(_points(x, y)), " ".join(band), dots)


def _points(x: np.ndarray, y: np.ndarray) -> Iterator[str]:
    return map("{:g},{:g}".format, x.tolist(), y.tolist())


def _short_count(step: int) -> str:
    return f"{step / 1e6:g}M" if step >= 1e6 else f"{step / 1e3:g}k" if step >= 1e4 else f"{step:,}"
