"""The keys under `trainer` and `exp_manager`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from isotron.configs.limits import Devices, Ranks
from isotron.configs.section import Count, NonNegative, NonNegativeInt, Positive, Section, Share

Mode = Literal["min", "max"]

_SPLIT = "(train|val|test)_"
# The direction in which each built-in metric improves. A monitor of any other metric must state its `mode`.
_PATTERNS: dict[Mode, str] = {
    "min": rf"{_SPLIT}((token_|lm_|sop_)?loss|(rewards|logps)_rejected|kl)|reduced_(lm_|sop_)?train_loss|grad_norm"
    r"|moe_(aux_loss|z_loss|max_load)|peak_memory_gib",
    "max": rf"{_SPLIT}((lm_|sop_)?accuracy|(token_)?f1|f1_micro|precision|recall(_at_\d+)?|mrr|pearson|spearman"
    r"|rouge[2L]?|exact_string_match|rewards_margin|(rewards|logps)_chosen)"
    r"|moe_min_load|consumed_samples|tokens_per_second|shared_prefix_saving|matrix_rate_share",
}
_TRACKERS = ("wandb", "mlflow")

# Lightning and NeMo write "no limit" as -1.
Limit = Annotated[Count | None, BeforeValidator(lambda value: None if value == -1 else value)]
Keep = Annotated[NonNegativeInt | None, BeforeValidator(lambda value: None if value == -1 else value)]

_MAX_STEPS_WITH_REPEATS = 10_000
"""By default, data is repeated only while the run stays within this many steps."""
_LONGEST_DEFAULT_INTERVAL = 100


def known_mode(metric: str, *, of_one_file: bool = False) -> Mode | None:
    """Return "min" or "max", or None for a user's metric and for one that measures no quality, such as `lr`.

    With `of_one_file`, the name may end in that of a validation file, as in `val_loss_news`.
    """
    suffix = "(_.+)?" if of_one_file else ""
    return next((mode for mode, names in _PATTERNS.items() if re.fullmatch(f"({names}){suffix}", metric)), None)


def _seconds(value: Any) -> Any:
    # YAML reads an unquoted 1:00:00:00 as a number in base 60, so no number can be trusted.
    if not isinstance(value, str) or not re.fullmatch(r"\d+(:\d+){3}", value):
        raise ValueError("DD:HH:MM:SS, in quotes in a YAML file")
    days, hours, minutes, seconds = map(int, value.split(":"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(Section):
    devices: Devices | None = None
    num_nodes: Ranks | None = None
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    precision: Literal[32, "32", "32-true", "bf16", "bf16-mixed", 16, "16", "16-mixed"] | None = None
    max_steps: Limit = None
    max_epochs: Limit = None
    default_epochs: Count = 3
    val_check_interval: Count | Share | None = None
    validate_at_start: bool = True
    limit_val_batches: NonNegativeInt | Share = 1.0
    limit_test_batches: NonNegativeInt | Share = 1.0
    log_every_n_steps: Count = 1
    gradient_clip_val: NonNegative | None = 1.0
    enable_progress_bar: bool = True
    distributed_timeout_minutes: Positive = 30.0
    callbacks: list[Any] | dict[str, Any] | None = None

    def callback_entries(self) -> dict[str, Any]:
        """Return the callbacks by config key. A named callback that is null is switched off."""
        entries = self.callbacks.items() if isinstance(self.callbacks, dict) else enumerate(self.callbacks or ())
        return {f"trainer.callbacks.{name}": entry for name, entry in entries if entry is not None}

    def problems(self) -> Iterator[str]:
        for key, entry in self.callback_entries().items():
            if not isinstance(entry, dict) or "_target_" not in entry:
                yield f"{key} is {entry!r}, but should be a group of keys: a _target_ and its arguments."

    @property
    def epoch_limit(self) -> int | None:
        return self.max_epochs or (None if self.max_steps else self.default_epochs)

    def total_steps(self, steps_per_epoch: int, batches_ahead: int = 0) -> int:
        """Return the run's length in steps: the first limit reached, or up to `default_epochs` if none is set.

        `batches_ahead` is how far the data position is ahead of the step, which can happen after the data changes.
        """
        epochs = self.epoch_limit
        if not (self.max_steps or self.max_epochs):
            epochs = max(min(self.default_epochs, _MAX_STEPS_WITH_REPEATS // steps_per_epoch), 1)
        limits = [self.max_steps, epochs and max(epochs * steps_per_epoch - batches_ahead, 1)]
        return min(filter(None, limits))

    def validation_interval(self, steps_per_epoch: int) -> int:
        """Return the steps between validations. Without a setting this is the upper limit, which a short run lowers."""
        if self.val_check_interval is None:
            return _LONGEST_DEFAULT_INTERVAL
        if isinstance(self.val_check_interval, int):
            return self.val_check_interval
        return max(1, int(self.val_check_interval * steps_per_epoch))


@dataclass(frozen=True, kw_only=True)
class MonitorConfig(Section):
    monitor: str = "val_loss"
    mode: Mode | None = None

    @property
    def direction(self) -> Mode:
        """The configured mode, or else the metric's known one. A run does not start if it has neither."""
        return self.mode or known_mode(self.monitor, of_one_file=True) or "min"


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(MonitorConfig):
    save_top_k: Keep = 1
    save_last_k: Limit = 1
    save_best_model: bool | None = None


@dataclass(frozen=True, kw_only=True)
class EarlyStoppingConfig(MonitorConfig):
    min_delta: NonNegative = 0.001
    patience: Count = 10
    strict: bool = True


@dataclass(frozen=True, kw_only=True)
class ExperimentConfig(Section):
    exp_dir: str | None = None
    name: str | None = None
    explicit_log_dir: str | None = None
    resume_if_exists: bool = True
    resume_on_changed_data: bool = False
    resume_on_changed_objective: bool = False
    max_time_per_run: Annotated[NonNegative, BeforeValidator(_seconds)] | None = None
    create_tensorboard_logger: bool = True
    create_wandb_logger: bool = False
    wandb_logger_kwargs: dict[str, Any] | None = None
    create_mlflow_logger: bool = False
    mlflow_logger_kwargs: dict[str, Any] | None = None
    create_checkpoint_callback: bool = True
    checkpoint_callback_params: CheckpointConfig = CheckpointConfig()
    create_early_stopping_callback: bool = False
    early_stopping_callback_params: EarlyStoppingConfig = EarlyStoppingConfig()

    def trackers(self) -> dict[str, dict[str, Any]]:
        """Return the arguments of each enabled tracker, by library name."""
        return {name: self._arguments(name) for name in _TRACKERS if getattr(self, f"create_{name}_logger")}

    def idle_keys(self) -> list[str]:
        idle = [name for name in _TRACKERS if self._arguments(name) and name not in self.trackers()]
        return [f"exp_manager.{name}_logger_kwargs" for name in idle]

    def _arguments(self, tracker: str) -> dict[str, Any]:
        given = getattr(self, f"{tracker}_logger_kwargs") or {}
        return {key: value for key, value in given.items() if value is not None}

    def problems(self) -> Iterator[str]:
        for name, arguments in self.trackers().items():
            for key in filter(arguments.get, ("log_model", "checkpoint_name")):
                yield f"exp_manager.{name}_logger_kwargs.{key} is for uploading checkpoints, which Isotron does not do."
        saving = self.checkpoint_callback_params
        if saving.save_best_model and (saving.save_top_k == 0 or not self.create_checkpoint_callback):
            yield "exp_manager.checkpoint_callback_params.save_best_model needs checkpoints, and save_top_k above 0."
