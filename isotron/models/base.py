"""The LightningModule behind every model. Its hooks call the `Run` in `training/run.py`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from isotron.configs.job import RECIPES, parse_model_alone
from isotron.configs.model import ModelConfig
from isotron.configs.section import plain
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.loaders import Loader, PrefetchedLoader
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError
from isotron.losses import CrossEntropy, Objective
from isotron.specs.base import ModelSpec
from isotron.training.checks import require_hardware
from isotron.training.run import Run
from isotron.training.runtime import Runtime
from isotron.training.trainer import MegatronStrategy, run_of

_placement = ContextVar("placement", default=(torch.device("cpu"), torch.float32))
"""The device and dtype for `restore_from`. They are not arguments, because subclasses have their own constructors."""


class MegatronModel(LightningModule):
    """A model, whose network is built when its trainer starts, or at once on the CPU if it has no trainer."""

    _spec_class: ClassVar[type[ModelSpec[Any]]]

    def __init__(
        self, cfg: Mapping[str, Any], trainer: Trainer | None = None, *, objective: Objective | None = None
    ) -> None:
        super().__init__()
        self.automatic_optimization = False  # megatron-core's schedule runs the backward pass.
        self.cfg = cfg
        run = None if trainer is None else run_of(trainer)
        self._runtime = Runtime(self._spec_class(self._checked_config(plain(cfg), run), objective, finder=run))
        self.network = self._runtime.network
        if run is None:
            self._runtime.build_alone(*_placement.get())
        else:
            self.trainer = trainer
            require_hardware(self._spec.config, run.world.cluster)
            for note in self._spec.found.notes:  # The model may be scored or saved without a `fit`, so warn now.
                self._runtime.warn(note)

    @classmethod
    def restore_from(
        cls,
        restore_path: str | os.PathLike[str],
        override_config_path: Mapping[str, Any] | None = None,
        map_location: str | torch.device | None = None,
        *,
        trainer: Trainer | None = None,
        dtype: torch.dtype | str | None = None,
    ) -> Self:
        """Load a saved model, a checkpoint, a .nemo archive, a Hugging Face or peft folder, or `hf://org/name`.

        It is built in evaluation mode, on `map_location` and in `dtype`, by default on the CPU and in fp32.
        `override_config_path` holds keys of a recipe's `model` group, such as the data to train on with `trainer`.
        """
        if not isinstance(override_config_path or {}, Mapping):
            raise IsotronError(
                "override_config_path should be a group of keys, such as cfg.model. Load the file first."
            )
        device = usable_device(map_location)
        if dtype is not None and trainer is not None:
            raise IsotronError("With a trainer, trainer.precision chooses the dtype. Leave dtype out.")
        token = _placement.set((device, _float_type(dtype)))
        try:
            values = plain(override_config_path or {}) | {"restore_from_path": os.fspath(restore_path)}
            model = cls(values, trainer).eval()
        finally:
            _placement.reset(token)
        # Load the tokenizer now, while its files are there. A model without one still gives logits.
        with suppress(IsotronError):
            _ = model.tokenizer
        # The weights are in place already, but Lightning's `device` and `dtype` attributes follow only `to`.
        model = model if dtype is None else model.to(_float_type(dtype))
        return model if map_location is None else model.to(map_location)

    def save_to(self, save_path: str | os.PathLike[str]) -> None:
        """Write the model as a folder that `restore_from` reads. Under a launcher, call it on every rank."""
        self._runtime.save(Path(save_path).expanduser())

    def score(self, records: Iterable[Mapping[str, Any]], *, prompt_template: str | None = None) -> list[float]:
        """Return the mean loss over each record's supervised tokens, or 0 for a record that has none."""
        return self._runtime.evaluate_each(self._spec.samples_to_score(records, prompt_template), CrossEntropy())

    @property
    def tokenizer(self) -> Tokenizer:
        return self._spec.tokenizer

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # Python has no super() for a setter.
        vars(LightningModule)["trainer"].fset(self, trainer)
        strategy = getattr(trainer, "strategy", None)
        self._runtime.attach(trainer, strategy.run.job if isinstance(strategy, MegatronStrategy) else None)

    @property
    def _spec(self) -> ModelSpec[Any]:
        return self._runtime.spec

    @property
    def _run(self) -> Run:
        return run_of(self._trainer)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
        self._runtime.wait_for_weights()
        return super().named_parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._runtime.wait_for_weights()
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if assign:
            raise IsotronError("assign=True would cut the weights off from saving and training. Leave it out.")
        self._runtime.wait_for_weights()
        return super().load_state_dict(state_dict, strict)

    def __getstate__(self) -> dict[str, Any]:
        raise IsotronError("A model cannot be pickled or copied. Use save_to and restore_from.")

    # Lightning's hooks, in the order in which it calls them.

    def setup(self, stage: str) -> None:
        self._run.set_up_data()

    def configure_model(self) -> None:
        self._run.build_network()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._run.build_optimizer()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._run.restore_position(checkpoint)

    def train_dataloader(self) -> Loader | PrefetchedLoader:
        return self._run.prefetched(self._runtime.data.training)

    def on_train_start(self) -> None:
        self._run.start_training()

    def training_step(self, batch: GlobalBatch, batch_idx: int) -> Tensor:
        return torch.tensor(self._run.step(batch))

    def on_train_end(self) -> None:
        self._runtime.wait_for_weights()

    def val_dataloader(self) -> Loader | PrefetchedLoader:
        return self._run.prefetched(self._runtime.evaluation_loader)

    def on_validation_epoch_start(self) -> None:
        self._run.start_evaluation()

    def validation_step(self, batch: GlobalBatch, batch_idx: int) -> dict[str, Any]:
        return self._run.evaluate(batch)

    def on_validation_epoch_end(self) -> None:
        self._run.end_evaluation()

    def test_dataloader(self) -> Loader | PrefetchedLoader:
        return self.val_dataloader()

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: GlobalBatch, batch_idx: int) -> dict[str, Any]:
        return self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def teardown(self, stage: str) -> None:
        self._runtime.data.monitor.close()

    @classmethod
    def _checked_config(cls, values: dict[str, Any], run: Run | None) -> ModelConfig:
        """Parse the `model` keys, or reuse the trainer's parsed config if the caller has not changed them."""
        spec_class = cls._spec_class
        if run is not None and RECIPES[run.job.recipe].schema.architecture is spec_class.architecture_class:
            job = run.job
            values = job.migrated(values)  # The keys may come from a config that the job has migrated.
            job_values = job.values.get("model") or {}
            if values == job_values:
                return job.model
            path = values.get("restore_from_path")
            if path and isinstance(path, str) and values == job_values | {"restore_from_path": path}:
                return replace(job.model, restore_from_path=path)  # This is the call from `restore_from`.
        return parse_model_alone(values, spec_class.recipe_for(values))


def usable_device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=name or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise IsotronError(f"The device {name} cannot be used: {str(error).splitlines()[0]}") from error


def _float_type(dtype: torch.dtype | str | None) -> torch.dtype:
    name = str(dtype or "float32").removeprefix("torch.")
    if name not in ("float32", "bfloat16", "float16"):
        raise IsotronError(f"dtype is {dtype!r}, but should be float32, bfloat16 or float16.")
    return getattr(torch, name)
