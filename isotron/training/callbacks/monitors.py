"""Monitored metrics: early stopping that survives a restart, and the checks that a run can rank its steps."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from isotron.configs.predictions import BUILT_IN_METRICS, prediction_configs
from isotron.configs.trainer import CheckpointConfig, EarlyStoppingConfig, MonitorConfig, known_mode
from isotron.errors import did_you_mean, raise_problems
from isotron.training.runtime import Runtime, runtime_of

_OTHER_REASONS = {
    EarlyStoppingReason.STOPPING_THRESHOLD: "reached the stopping threshold",
    EarlyStoppingReason.DIVERGENCE_THRESHOLD: "passed the divergence threshold",
    EarlyStoppingReason.NON_FINITE_METRIC: "is not finite",
}
_SAVING = "exp_manager.checkpoint_callback_params"
_STOPPING = "exp_manager.early_stopping_callback_params"
_BAD_MONITOR = "The run cannot tell which step is best"
_HARMLESS = (EarlyStopping, ProgressBar)
_STEP_METRICS = ("grad_norm", "lr", "consumed_samples", "tokens_per_second")


class ConfiguredEarlyStopping(EarlyStopping):
    _is_comparable = True

    def __init__(self, config: EarlyStoppingConfig) -> None:
        super().__init__(
            monitor=config.monitor,
            mode=config.direction,
            min_delta=config.min_delta,
            patience=config.patience,
            strict=False,  # `RequireMonitored` checks the monitor, after the step is saved.
            check_on_train_epoch_end=False,
        )

    @property
    def state_key(self) -> str:
        """Use the key of Lightning's own class, under which checkpoints store the state."""
        return super().state_key.replace(type(self).__qualname__, EarlyStopping.__qualname__)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        validation = runtime_of(pl_module).data.evaluation("validation")
        self._is_comparable = validation is None or validation.fingerprint == checkpoint["scored_on"]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state but keep the config's patience, so that raising it lets a stopped run continue."""
        if self._is_comparable:  # A score on other validation data cannot be compared with new ones.
            super().load_state_dict(state_dict | {"patience": self.patience, "stopping_reason": 0})


def has_stopped_early(trainer: Trainer, checkpoint: Mapping[str, Any]) -> bool:
    """Tell whether one of the trainer's callbacks, with its current settings, has ended the run in `checkpoint`."""
    final_reasons = {reason.value for reason in _OTHER_REASONS}
    for callback in trainer.early_stopping_callbacks:
        state = checkpoint.get("callbacks", {}).get(callback.state_key)
        if state and (state["wait_count"] >= callback.patience or state.get("stopping_reason") in final_reasons):
            return True
    return False


def reason_for_stopping(trainer: Trainer) -> str | None:
    """Say why an early stopping callback has ended the run, if one has."""
    for callback in trainer.early_stopping_callbacks:
        if callback.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED:
            margin = f" by more than {abs(callback.min_delta):g}" if callback.min_delta else ""
            span = "validation" if callback.wait_count == 1 else f"{callback.wait_count} validations"
            return f"{callback.monitor} did not improve{margin} in the last {span}"
        if callback.stopping_reason in _OTHER_REASONS:
            return f"{callback.monitor} {_OTHER_REASONS[callback.stopping_reason]}"
    return None


def forget_scores(trainer: Trainer) -> None:
    """Reset the early stopping callbacks of a trainer that begins another run."""
    for callback in trainer.early_stopping_callbacks:
        callback.best_score = torch.tensor(torch.inf if callback.mode == "min" else -torch.inf)
        callback.wait_count = 0
        callback.stopping_reason = EarlyStoppingReason.NOT_STOPPED


def final_model_ranking(trainer: Trainer, config: CheckpointConfig) -> CheckpointConfig | None:
    """Return the metric whose best step becomes the run's model, or None if the last step does."""
    if config.save_best_model:
        return config
    stopping = trainer.early_stopping_callback
    if config.save_best_model is None and stopping is not None:
        return replace(config, monitor=stopping.monitor, mode="max" if stopping.mode == "max" else "min")
    return None


def has_user_hooks(trainer: Trainer) -> bool:
    """Tell whether the user has a callback or a model subclass, which may log metrics or change the weights."""
    others = [each for each in [trainer.lightning_module, *trainer.callbacks] if not isinstance(each, _HARMLESS)]  # type: ignore[attr-defined]
    return any(not type(each).__module__.startswith("isotron.") for each in others)


def check_monitors(runtime: Runtime) -> None:
    """Refuse a monitor that is known to be wrong once the data is read, before the weights load."""
    manager, problems = runtime.job.exp_manager, []
    if runtime.data.evaluation("validation") is None:
        needs = {
            f"{_SAVING}.save_best_model": manager.checkpoint_callback_params.save_best_model
            and _needs_validation(manager.checkpoint_callback_params.monitor),
            "exp_manager.create_early_stopping_callback": manager.create_early_stopping_callback,
        }
        problems = [f"{key} needs validation. {_how_to_validate(runtime)}" for key, is_on in needs.items() if is_on]
    for key, config in _monitors(runtime).items() if not problems else ():
        problems += _problems(key, config, runtime)
    raise_problems(_BAD_MONITOR, problems)


class RequireMonitored(Callback):
    """Checks that a user-defined monitored metric has been logged, after the first step and the first validation."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged: set[str] = set()
        self._is_validated = not trainer.enable_validation
        self._has_stepped = False
        self._monitors = _monitors(runtime_of(pl_module))

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self._has_stepped = True
        self._check(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Many callbacks skip the validation at the start, which Lightning calls a sanity check.
        if trainer.state.fn == "fit" and not (trainer.sanity_checking and has_user_hooks(trainer)):
            self._is_validated = True
            self._check(trainer)

    def _check(self, trainer: Trainer) -> None:
        self._logged.update(trainer.callback_metrics)
        problems = [
            _unknown(key, config.monitor, self._logged)
            for key, config in self._monitors.items()
            if self._is_validated and config.monitor not in self._logged and getattr(config, "strict", True)
            # A callback may log under any name from any hook.
            if self._has_stepped or (_needs_validation(config.monitor) and not has_user_hooks(trainer))
        ]
        raise_problems(_BAD_MONITOR, problems)


def _monitors(runtime: Runtime) -> dict[str, MonitorConfig]:
    """Return the monitors that are in use, by their config key."""
    monitors: dict[str, MonitorConfig] = {}
    manager = runtime.job.exp_manager
    saving = manager.checkpoint_callback_params
    # A run without validation ignores the default monitor, and keeps its latest checkpoints.
    is_idle = saving.monitor == CheckpointConfig.monitor and runtime.data.evaluation("validation") is None
    if manager.create_checkpoint_callback and not is_idle:
        monitors[_SAVING] = saving
    for callback in runtime.trainer.early_stopping_callbacks:
        if isinstance(callback, ConfiguredEarlyStopping):
            monitors[_STOPPING] = manager.early_stopping_callback_params
        elif type(callback) is EarlyStopping:
            mode: Any = callback.mode
            monitors["EarlyStopping"] = EarlyStoppingConfig(monitor=callback.monitor, mode=mode, strict=callback.strict)
    return monitors


def _problems(key: str, config: MonitorConfig, runtime: Runtime) -> Iterator[str]:
    monitor = config.monitor
    ours = built_in_metrics(runtime)
    # Metrics that only some machines and models have, such as `peak_memory_gib`, are checked after the first step.
    is_conditional = known_mode(monitor) is not None and not monitor.startswith(("train_", "val_", "test_", "reduced_"))
    is_ours = monitor in ours or is_conditional
    mode = known_mode(monitor, of_one_file=is_ours)
    if is_ours and mode and config.mode not in (None, mode):
        better = "higher" if mode == "max" else "lower"
        yield f"A {better} {monitor} is better, so {key}.mode should be {mode}, not {config.mode}."
    elif not is_ours and not _may_be_user_defined(monitor, runtime):
        if _needs_validation(monitor) and runtime.data.evaluation("validation") is None:
            yield f"{key}.monitor is {monitor!r}, which needs validation. {_how_to_validate(runtime)}"
        else:
            yield _unknown(key, monitor, ours)
    elif not (mode or config.mode):
        yield (
            f"{key}.monitor is {monitor!r}, and Isotron does not know whether a higher value of that is better. "
            f"Set {key}.mode to max or min.{'' if is_ours else did_you_mean(monitor, ours)}"
        )


def built_in_metrics(runtime: Runtime) -> list[str]:
    """List the metrics that this run logs on any machine."""
    task, architecture = runtime.spec.task, runtime.spec.architecture
    names = [*_STEP_METRICS, *task.training_metric_names(architecture)]
    if validation := runtime.data.evaluation("validation"):
        generated = prediction_configs(runtime.config.data)["validation"].metric_names
        scores = [*task.validation_metric_names(architecture), "dropped_samples"]
        scores += [value for name in generated for value in BUILT_IN_METRICS.get(name, ())]
        suffixes = ["", *(f"_{name}" for name in validation.dropped if len(validation.dropped) > 1)]
        names += [f"val_{name}{suffix}" for suffix in suffixes for name in scores]
    return names


def _may_be_user_defined(monitor: str, runtime: Runtime) -> bool:
    """Tell whether a user-defined callback, objective or metric function could log `monitor`."""
    if has_user_hooks(runtime.trainer):
        return True
    prefixes = []
    is_validated = runtime.data.evaluation("validation") is not None
    if not type(runtime.spec.objective).__module__.startswith("isotron."):
        prefixes += ["train_", "val_"] if is_validated else ["train_"]
    for name in prediction_configs(runtime.config.data)["validation"].metric_names if is_validated else ():
        if name not in BUILT_IN_METRICS:
            prefixes.append(f"val_{name.rpartition('.')[2]}")
    return monitor.startswith(tuple(prefixes))


def _needs_validation(monitor: str) -> bool:
    return monitor.startswith("val_")


def _unknown(key: str, monitor: str, names: Collection[str]) -> str:
    return f"{key}.monitor is {monitor!r}, which is not a metric of this run.{did_you_mean(monitor, names)}"


def _how_to_validate(runtime: Runtime) -> str:
    if runtime.job.trainer.limit_val_batches == 0:
        return "Raise trainer.limit_val_batches above 0, or leave that key out."
    return f"Set {runtime.config.data.keys_for('validation')}, or leave that key out."
