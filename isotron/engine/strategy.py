"""Lets Lightning's Trainer drive the engine. Lightning keeps the loop; megatron-core keeps the model."""

import atexit
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from isotron import atomic
from isotron.configs.trainer import TrainerConfig
from isotron.engine.checkpoint import check_checkpoint, load_checkpoint, read_trainer_state, save_checkpoint
from isotron.engine.cluster import RENDEZVOUS_FILE, Cluster
from isotron.engine.groups import all_reduce, on_loopback
from isotron.engine.optimizer import MegatronAdamW
from isotron.engine.step import Engine
from isotron.errors import IsotronError


class MegatronStrategy(DDPStrategy):
    def __init__(self, config: TrainerConfig) -> None:
        self.config, self.cluster = config, Cluster.resolve(config)
        super().__init__(cluster_environment=self.cluster.environment())
        self.engine: Engine | None = None
        self.describe_model: Callable[[Path], None] = lambda folder: None
        """Writes what, beside the weights, makes a checkpoint a model."""
        self.latest_metrics: dict[str, float] = {}
        """Everything recorded for the latest step, in full precision."""

    @property
    def world(self) -> dist.ProcessGroup:
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    def _configure_launcher(self) -> None:
        if self.cluster.must_start_ranks:  # Only from the user's own script, which Lightning then runs again.
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        if dist.is_initialized():
            if dist.get_world_size() != self.world_size:
                raise IsotronError(
                    f"This process is already one of {dist.get_world_size()} ranks, but the trainer is set up "
                    f"for {self.world_size}. Set trainer.devices and trainer.num_nodes to match."
                )
            return
        self.cluster.share_cores()
        with on_loopback(self.cluster.is_one_machine):
            if self.world_size > 1 and RENDEZVOUS_FILE not in os.environ:
                super().setup_distributed()
                return
            store = dist.HashStore() if self.world_size == 1 else dist.FileStore(os.environ[RENDEZVOUS_FILE])
            dist.init_process_group(
                self._get_process_group_backend(),
                store=store,
                rank=self.global_rank,
                world_size=self.world_size,
                device_id=self.root_device if self.root_device.type == "cuda" else None,
            )
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())

    def setup(self, trainer: Trainer) -> None:
        """Unlike DDP, neither wrap the model nor copy rank 0's weights, which are only its shard."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)

    def teardown(self) -> None:
        """Lightning would move the weights to the host, out of the buffers that they are views of."""

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return batch  # The engine moves each micro-batch, once it is cut.

    def any_rank(self, flag: bool) -> bool:
        return bool(all_reduce(torch.tensor(int(flag), device=self.root_device), self.world))

    def record(self, metrics: Mapping[str, float], *, to_loggers: bool) -> None:
        """Hand on metrics that are already global."""
        module = self.lightning_module
        assert module is not None
        trainer = module.trainer
        if self.latest_metrics.get("global_step") != trainer.global_step:
            self.latest_metrics = {"global_step": trainer.global_step}
        self.latest_metrics.update(metrics)
        # `validate` and `test` return only what Lightning itself sends to the loggers.
        is_result = trainer.state.fn != TrainerFn.FITTING
        values = {
            name: torch.tensor(value, dtype=torch.float64, device=self.root_device) for name, value in metrics.items()
        }
        # Lightning wants epoch-level values reduced over ranks, and the maximum of equal values is safe.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*but have no logger configured")
            module.log_dict(values, logger=is_result, batch_size=1, sync_dist=not trainer.training, reduce_fx="max")
        if to_loggers and not is_result:  # Directly, because Lightning would number the steps from 0.
            for logger in trainer.loggers:
                logger.log_metrics({"global_step": trainer.global_step, **metrics}, trainer.global_step)
                logger.save()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False  # It is restored with the weights.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self.engine is None or self._optimizer is None:
            raise IsotronError("Only a model that has been trained has a checkpoint. Use save_to for its weights.")
        # The loops' counters all follow from the step, whichever hook the checkpoint is saved from.
        state = {key: value for key, value in checkpoint.items() if key != "loops"}
        is_current = self.latest_metrics.get("global_step") == state["global_step"]
        state["metrics"] = self.latest_metrics if is_current else {}
        state["loss_scaler"] = self._optimizer.scaler_state
        save_checkpoint(Path(filepath), self.engine, self._optimizer, state, self.describe_model)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        folder = Path(checkpoint_path)
        check_checkpoint(folder, self.world)
        return {**read_trainer_state(folder), "folder": folder}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.engine is not None
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        load_checkpoint(checkpoint["folder"], self.engine, self._optimizer if is_fitting else None)
        self.latest_metrics = dict(checkpoint["metrics"])
        if is_fitting and self._optimizer:
            self._optimizer.scaler_state = checkpoint["loss_scaler"]
            _fast_forward(trainer, checkpoint["global_step"], checkpoint["steps_per_epoch"])

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self.is_global_zero:
            atomic.retire(Path(filepath))

    @property
    def _optimizer(self) -> MegatronAdamW | None:
        return next((each for each in self.optimizers if isinstance(each, MegatronAdamW)), None)


def _fast_forward(trainer: Trainer, steps: int, steps_per_epoch: int) -> None:
    """Set Lightning's counters as if it had just taken `steps` steps itself."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for progress, count in (
        (epoch_loop.manual_optimization.optim_step_progress, steps),
        (epoch_loop.batch_progress, steps),
        (trainer.fit_loop.epoch_progress, steps // steps_per_epoch),
    ):
        for tracker in (progress.total, progress.current):
            tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), count))
    epoch_loop._batches_that_stepped = steps
    trainer.num_sanity_val_steps = 0
