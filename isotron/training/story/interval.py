"""Chooses how often a run validates, if its config leaves that open.

The choice rests on rough, fixed rates and never on a clock or the layout. It decides which steps can be the best and
when early stopping looks, so it must be the same whenever the same job runs.
"""

import math

from isotron.configs.predictions import prediction_configs
from isotron.training.runtime import Runtime
from isotron.training.story.opening import count_parameters

_POINTS_ON_A_CURVE = 10
_FLOPS = {"cpu": 1e11, "cuda": 2e14}
_SHORTEST_STEP_SECONDS = 0.1
_CHECKPOINT_SECONDS_PER_PARAMETER = 12 / 5e8
"""A weight and Adam's two moments, in fp32, at 500 MB/s."""
_SCORED_BATCH_STEPS = 0.3
_GENERATED_BATCH_STEPS = 5.0
_TRAINING_PER_VALIDATION = 1.25
"""The least training between two validations, as a multiple of the cost of one and of its checkpoint."""


def validation_interval(runtime: Runtime, steps: int) -> int:
    """Return the configured interval, or else one that gives a short run up to ten evenly spaced validations."""
    config, data = runtime.job.trainer, runtime.data
    longest = config.validation_interval(len(data.training))
    validation = data.evaluation("validation")
    if config.val_check_interval is not None or validation is None or not 0 < steps < _POINTS_ON_A_CURVE * longest:
        return longest
    generates = prediction_configs(runtime.config.data)["validation"].generates
    cost = len(validation) * (_GENERATED_BATCH_STEPS if generates else _SCORED_BATCH_STEPS)
    cost += _checkpoint_steps(runtime)
    validations = min(int(steps / max(_TRAINING_PER_VALIDATION * cost, 1)), _POINTS_ON_A_CURVE)
    return min(math.ceil(steps / max(validations, 1)), longest)


def _checkpoint_steps(runtime: Runtime) -> float:
    """Estimate the time to write a checkpoint, in training steps."""
    parameters = count_parameters(runtime.engine)
    flops = 6 * parameters.total * runtime.data.training.batch(0).num_tokens
    step_seconds = max(flops / _FLOPS[runtime.engine.device.type], _SHORTEST_STEP_SECONDS)
    return parameters.trained * _CHECKPOINT_SECONDS_PER_PARAMETER / step_seconds
