"""Chooses how often a run validates, if its config leaves that open.

The choice rests on rough, fixed rates and never on a clock or the layout. It decides which steps can be the best and
when early stopping looks, so it must be the same whenever the same job runs.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from isotron.configs.predictions import prediction_configs
from isotron.training.runtime import Runtime
from isotron.training.story.opening import Parameters, count_parameters

_CHOICE = "chosen_interval"
_FEWEST_VALIDATIONS = 3
_MOST_VALIDATIONS = 10
_FLOPS = {"cpu": 1e11, "cuda": 2e14}
_SHORTEST_STEP_SECONDS = 0.1
_CHECKPOINT_SECONDS_PER_PARAMETER = 12 / 5e8
"""A weight and Adam's two moments, in fp32, at 500 MB/s."""
_SCORED_BATCH_STEPS = 0.3
_GENERATED_BATCH_STEPS = 5.0
_SHORTEST_GENERATION_SECONDS = 2.0
_SHARE_OF_TRAINING_TIME = 0.8
_SECONDS_ALWAYS_ALLOWED = 30.0


@dataclass(frozen=True)
class Costs:
    """Estimates of the seconds that a training step, a validation and a checkpoint take."""

    step: float
    validation: float
    checkpoint: float

    @classmethod
    def estimate(cls, parameters: Parameters, tokens: int, device: str, batches: float, generates: bool) -> "Costs":
        """`tokens` is the size of a training batch, and `batches` is the size of the validation set."""
        step = max(6 * parameters.total * tokens / _FLOPS[device], _SHORTEST_STEP_SECONDS)
        generation = max(_GENERATED_BATCH_STEPS * step, _SHORTEST_GENERATION_SECONDS)
        batch = generation if generates else _SCORED_BATCH_STEPS * step
        return cls(step, batches * batch, parameters.trained * _CHECKPOINT_SECONDS_PER_PARAMETER)

    def interval(self, steps: int) -> int:
        """Space out as many validations as the run has time for. Slow checkpoints alone never cost it its curve."""
        allowed = max(_SHARE_OF_TRAINING_TIME * steps * self.step, _SECONDS_ALWAYS_ALLOWED)
        fewest = min(allowed // self.validation, _FEWEST_VALIDATIONS)
        affordable = min(allowed // (self.validation + self.checkpoint), _MOST_VALIDATIONS)
        return math.ceil(steps / max(affordable, fewest, 1))


def validation_interval(runtime: Runtime) -> int:
    """Return the configured interval, or else one that gives a short run a curve. All ranks call this together."""
    config, data, steps = runtime.job.trainer, runtime.data, runtime.trainer.max_steps
    longest = config.validation_interval(len(data.training))
    validation = data.evaluation("validation")
    if config.val_check_interval is not None or validation is None or not 0 < steps < _MOST_VALIDATIONS * longest:
        return longest
    costs = Costs.estimate(
        count_parameters(runtime.engine),
        data.training.batch(0).num_tokens,
        runtime.engine.device.type,
        validation.num_samples / runtime.config.global_batch_size,
        prediction_configs(runtime.config.data)["validation"].generates,
    )
    return min(costs.interval(steps), longest)


def interval_state(runtime: Runtime) -> dict[str, Any]:
    """Return a checkpoint's record of the chosen interval, which is None if the config set it."""
    trainer = runtime.trainer
    choice = {"max_steps": trainer.max_steps, "interval": trainer.val_check_interval}
    return {_CHOICE: choice if runtime.job.trainer.val_check_interval is None else None}


def resumed_interval(checkpoint: Mapping[str, Any], runtime: Runtime, steps: int) -> int | None:
    """Return the interval that a resumed run keeps, unless its config, length or validation data call for another."""
    config, data = runtime.job.trainer, runtime.data
    if config.val_check_interval is not None:
        return None
    if _CHOICE not in checkpoint:  # The run began when the default was the same for every length.
        return config.validation_interval(len(data.training))
    choice = checkpoint[_CHOICE]
    is_same = choice and choice["max_steps"] == steps and checkpoint["scored_on"] == data.validation_fingerprint
    return choice["interval"] if is_same else None
