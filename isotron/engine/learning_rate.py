"""NeMo's learning-rate schedules, as functions of the step."""

import math

from isotron.configs.model import OptimizerConfig

_DEFAULT_WARMUP_RATIO = 0.03


def learning_rate(config: OptimizerConfig, step: int, run_length: int) -> float:
    """The rate of the update that follows `step` earlier ones."""
    schedule = config.sched
    peak = config.lr
    if schedule is None:
        return peak
    length = schedule.max_steps or run_length
    warmup = schedule.warmup_steps
    if warmup is None:
        warmup = int(length * (_DEFAULT_WARMUP_RATIO if schedule.warmup_ratio is None else schedule.warmup_ratio))

    if warmup and step <= warmup:
        return peak * (step / warmup if schedule.constant_steps else (step + 1) / (warmup + 1))
    if schedule.name == "WarmupPolicy":
        return peak
    decay_steps = length - warmup - schedule.constant_steps  # The constant steps are a tail at min_lr.
    progress = min((step - warmup) / decay_steps, 1) if decay_steps > 0 else 1
    remaining = 1 - progress if schedule.name == "WarmupAnnealing" else (1 + math.cos(math.pi * progress)) / 2
    return schedule.min_lr + (peak - schedule.min_lr) * remaining
