"""The Lightning strategy. It turns off what megatron-core does instead, and forwards the rest to the `Run`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from isotron import atomic
from isotron.errors import IsotronError
from isotron.training.run import Run
from isotron.training.runtime import WRONG_TRAINER


class MegatronStrategy(DDPStrategy):
    def __init__(self, run: Run) -> None:
        self.run = run
        cluster = run.world.cluster
        super().__init__(
            parallel_devices=cluster.rank_devices, cluster_environment=cluster.environment(), timeout=run.world.timeout
        )

    # Ranks and devices.

    def _configure_launcher(self) -> None:
        # The `isotron` command starts its own ranks. For a user's script, Lightning runs the script again.
        if self.run.world.cluster.must_start_ranks:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        assert self.cluster_environment is not None
        self.set_world_ranks()
        world = self.run.world
        world.connect(self.cluster_environment, self._get_process_group_backend())
        if world.has_other_ranks:
            world.watchdog.start(world.waiting)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.run.world.barrier()

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Keep the CPU as the default device, so that weights are initialized alike on every kind of hardware."""
        yield

    def setup(self, trainer: Trainer) -> None:
        """Set up the optimizer. Unlike DDP, do not wrap the model or broadcast rank 0's weights, which are a shard."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return batch  # The engine moves each micro-batch after splitting the batch.

    def teardown(self) -> None:
        """Leave the weights on the device. Unlike a model's `teardown`, this also runs after an error."""
        self.run.stop_prefetching()

    # Checkpoints. Weights and optimizer state are sharded, so they never pass through Lightning's dict.

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {}

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        assert self.lightning_module is not None
        return self.run.checkpointer.read(Path(checkpoint_path), self.lightning_module.trainer)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self.run.restore_tensors(checkpoint)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        self.run.write_checkpoint(checkpoint, Path(filepath), storage_options)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self.is_global_zero:
            atomic.retire(Path(filepath))


def run_of(trainer: Trainer | None) -> Run:
    """Return the run behind a trainer, and refuse a trainer that Isotron did not build."""
    if trainer is None or not isinstance(trainer.strategy, MegatronStrategy):
        raise IsotronError(WRONG_TRAINER)
    return trainer.strategy.run
