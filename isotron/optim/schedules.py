"""NeMo's learning-rate schedules, and a ramp between two schedules when a resumed run's length has changed."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from isotron.configs.model import OptimizerConfig, ScheduleConfig

_DEFAULT_WARMUP_RATIO = 0.03
_SHORTEST_RAMP = 10
"""The fewest steps in a ramp. A short run's warm-up may be a single step, which would still be a jump."""


def learning_rate(config: OptimizerConfig, step: int, run_length: int) -> float:
    """Return the rate of the update that follows `step` earlier ones."""
    schedule = config.sched
    peak = config.lr
    if schedule is None:
        return peak
    length = schedule.max_steps or run_length
    warmup = _warmup_steps(schedule, length)
    if warmup and step <= warmup:
        return peak * (step / warmup if schedule.constant_steps else (step + 1) / (warmup + 1))
    if schedule.name == "WarmupPolicy":
        return peak
    decay_steps = length - warmup - schedule.constant_steps  # The constant steps are a tail at min_lr.
    progress = min((step - warmup) / decay_steps, 1) if decay_steps > 0 else 1
    remaining = 1 - progress if schedule.name == "WarmupAnnealing" else (1 + math.cos(math.pi * progress)) / 2
    return schedule.min_lr + (peak - schedule.min_lr) * remaining


@dataclass(frozen=True)
class Ramp:
    """A linear transition from the rate that a run had when its length changed to the schedule for its new length."""

    start: int
    steps: int
    share_of_peak: float


@dataclass(frozen=True)
class Schedule:
    """The learning rates of one run. Each checkpoint stores its state, so that a restart does not change them."""

    config: OptimizerConfig
    run_length: int
    ramp: Ramp | None = None

    def rate(self, step: int) -> float:
        rate = learning_rate(self.config, step, self.run_length)
        ramp = self.ramp
        if ramp is None or step >= ramp.start + ramp.steps:
            return rate
        before = ramp.share_of_peak * self.config.lr
        return before + (rate - before) * (step + 1 - ramp.start) / (ramp.steps + 1)

    def state(self, steps_done: int) -> dict[str, Any]:
        latest = self.rate(max(steps_done - 1, 0))
        return {"length": self._length, "share_of_peak": self._share(latest), "ramp": self.ramp and asdict(self.ramp)}

    def resumed(self, steps_done: int, state: Mapping[str, Any] | None, latest_rate: float | None) -> Self:
        """Continue from a checkpoint's `state`. If it has none, go by its latest rate."""
        if self.config.sched is None or steps_done >= self.run_length:
            return self
        if state is None:
            is_higher = latest_rate is not None and self.rate(steps_done - 1) > latest_rate * (1 + 1e-6)
            return self._with_ramp(steps_done, self._share(latest_rate or 0)) if is_higher else self
        if state["length"] != self._length:
            return self._with_ramp(steps_done, state["share_of_peak"])
        return replace(self, ramp=state["ramp"] and Ramp(**state["ramp"]))

    @property
    def _length(self) -> int:
        return (self.config.sched and self.config.sched.max_steps) or self.run_length

    def _share(self, rate: float) -> float:
        return rate / self.config.lr if self.config.lr else 0.0

    def _with_ramp(self, start: int, share_of_peak: float) -> Self:
        """Add a ramp that is as long as the warm-up, but no longer than half of the remaining steps."""
        assert self.config.sched is not None
        steps = max(_warmup_steps(self.config.sched, self._length), _SHORTEST_RAMP)
        return replace(self, ramp=Ramp(start, min(steps, math.ceil((self.run_length - start) / 2)), share_of_peak))


def _warmup_steps(schedule: ScheduleConfig, length: int) -> int:
    if schedule.warmup_steps is not None:
        return schedule.warmup_steps
    return int(length * (_DEFAULT_WARMUP_RATIO if schedule.warmup_ratio is None else schedule.warmup_ratio))
