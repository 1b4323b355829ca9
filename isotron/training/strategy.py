"""Lets Lightning's Trainer drive the engine. Lightning keeps the loop; megatron-core keeps the model."""

import atexit
import io
import json
import logging
import os
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from isotron import atomic
from isotron.checkpoint.save_load import CheckpointWrite, check_checkpoint, load_moments, load_weights
from isotron.configs.job import Job
from isotron.convert.checkpoint.manifest import MANIFEST, DamagedCheckpointError, Manifest
from isotron.convert.checkpoint.pickles import TRAINER_STATE, explained, load_state, read_trainer_state
from isotron.convert.saved_model import Description
from isotron.data.text.tokenizer import Tokenizer
from isotron.engine.step import Engine
from isotron.errors import IsotronError
from isotron.optim.megatron import MegatronOptimizer
from isotron.parallel.cluster import RENDEZVOUS_FILE, Cluster
from isotron.parallel.groups import all_reduce, on_loopback, waiting_group
from isotron.parallel.watchdog import Watchdog

_IN_MANIFEST = ("global_step", "identity", "metrics", "scored_on")


@dataclass(frozen=True)
class InBackground:
    """As the `storage_options` of `trainer.save_checkpoint`, it lets training go on while the files are written."""

    afterwards: Callable[[], None]
    """Called on rank 0, once they are."""
    weights_may_change: bool = False
    """Whether anything but the optimizer may write to them meanwhile."""


class MegatronStrategy(DDPStrategy):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.config = job.trainer
        self.cluster = Cluster.resolve(job.trainer)
        super().__init__(
            parallel_devices=self.cluster.rank_devices,
            cluster_environment=self.cluster.environment(),
            timeout=self.timeout,
        )
        self.engine: Engine | None = None
        self.description: Description | None = None
        self.tokenizer: Tokenizer | None = None
        """These two are written beside the weights, which makes a checkpoint a model."""
        self.latest_metrics: dict[str, float] = {}
        """Everything recorded for the latest step, in full precision."""
        self.recorded_names: set[str] = set()
        self.resumes_from: Path | None = None
        """The checkpoint that a new network should take its weights from, which saves reading them twice."""
        self.has_weights_of: Path | None = None
        self.cleanup = ExitStack()
        """Closed when a stage ends, even if it fails. Lightning skips a model's own `teardown` after an error."""
        self.watchdog = Watchdog(self.timeout)
        self._write: CheckpointWrite | None = None

    @property
    def timeout(self) -> timedelta:
        return timedelta(minutes=self.config.distributed_timeout_minutes)

    @property
    def waiting(self) -> dist.ProcessGroup:
        """All ranks, with no timeout."""
        return waiting_group(self.cluster.is_one_machine)

    @property
    def has_other_ranks(self) -> bool:
        """False for a single rank, and in a process that has yet to start the ranks."""
        return dist.is_initialized() and self.world_size > 1

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """Lightning's, and users', are there to wait for a rank that reads or writes files."""
        if self.has_other_ranks:
            dist.all_reduce(torch.zeros(1), group=self.waiting)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Watch for stalled ranks during one stage of the trainer."""
        self.watchdog = Watchdog(self.timeout)
        with self.watchdog.watching():
            yield
            self.barrier()  # A rank that left earlier would seem to have stalled.

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.has_other_ranks:
            self.watchdog.start(self.waiting)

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
                # Lightning's own method would pass `device_id`, with which NCCL serialises a pipeline's sends.
                assert self.cluster_environment is not None
                _init_dist_connection(self.cluster_environment, self._get_process_group_backend(), timeout=self.timeout)
                return
            store = dist.HashStore() if self.world_size == 1 else dist.FileStore(os.environ[RENDEZVOUS_FILE])
            dist.init_process_group(
                self._get_process_group_backend(),
                store=store,
                timeout=self.timeout,
                rank=self.global_rank,
                world_size=self.world_size,
            )
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Lightning would make the GPU the default device. Weights are drawn and read on the host, as at any layout."""
        yield

    def setup(self, trainer: Trainer) -> None:
        """Unlike DDP, neither wrap the model nor copy rank 0's weights, which are only its shard."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            # Lightning would wait for the device before each step to spread a SIGTERM. `Interruption` does that job.
            vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None
            _count_logged_steps_from_one(trainer)

    def teardown(self) -> None:
        """Run the stage's cleanup. Unlike Lightning, leave the weights on the device, in their buffers."""
        self.cleanup.close()

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return batch  # The engine moves each micro-batch, once it is cut.

    def any_rank(self, flag: bool) -> bool:
        return bool(self.max_over_ranks(flag))

    def max_over_ranks(self, value: float) -> float:
        """It never waits for the device."""
        assert self.engine is not None
        own = torch.tensor(value, dtype=torch.float64)
        return all_reduce(own, self.engine.groups.host, op=dist.ReduceOp.MAX).item()

    def record(self, metrics: Mapping[str, float], *, to_loggers: bool) -> None:
        """Hand on metrics that are already global."""
        module = self.lightning_module
        assert module is not None
        trainer = module.trainer
        if self.latest_metrics.get("global_step") != trainer.global_step:
            self.latest_metrics = {"global_step": trainer.global_step}
        self.latest_metrics.update(metrics)
        self.recorded_names.update(metrics)
        # `validate` and `test` return only what Lightning itself sends to the loggers.
        is_result = trainer.state.fn != TrainerFn.FITTING
        # A step's values stay on the host, where reading them costs no wait. The others are about to be reduced.
        device = "cpu" if trainer.training else self.root_device
        values = {name: torch.tensor(value, dtype=torch.float64, device=device) for name, value in metrics.items()}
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
        return False  # The optimizer's state is restored with the weights.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self.engine is None or self._optimizer is None:
            raise IsotronError("Only a model that has been trained has a checkpoint. Use save_to for its weights.")
        assert self.description is not None
        assert self.tokenizer is not None
        # The loops' counters all follow from the step, whichever hook the checkpoint is saved from.
        state = {key: value for key, value in checkpoint.items() if key != "loops"}
        is_current = self.latest_metrics.get("global_step") == state["global_step"]
        state["metrics"] = dict(self.latest_metrics) if is_current else {}
        state["loss_scaler"] = self._optimizer.scaler_state()
        torch.save(state, serialised := io.BytesIO())  # Now, before the callbacks' states move on.
        if self._write is None and self.is_global_zero:
            self._warn_if_unreadable(serialised)
        description = self.description
        tokenizer = self.tokenizer.backend

        def write_the_rest(draft: Path) -> None:
            (draft / TRAINER_STATE).write_bytes(serialised.getvalue())
            description.write(draft, tokenizer)

        about = {key: state[key] for key in _IN_MANIFEST}
        manifest = Manifest(optimizer_updates=self._optimizer.updates, files={}, **about)
        options = storage_options if isinstance(storage_options, InBackground) else InBackground(lambda: None)
        self.finish_saving()
        self._write = CheckpointWrite(
            Path(filepath), self.engine, self._optimizer, manifest, write_the_rest, options.afterwards, self.watchdog
        )
        if options is not storage_options:  # Whoever calls `trainer.save_checkpoint` expects the files on return.
            self.finish_saving()
        elif options.weights_may_change:
            self._write.wait_for_tensors()

    def _warn_if_unreadable(self, serialised: io.BytesIO) -> None:
        """At the first save, and not only when the run has to resume."""
        try:
            load_state(io.BytesIO(serialised.getvalue()), self._users_modules())
        except pickle.UnpicklingError as error:
            logging.getLogger("isotron").warning(
                f"This run's checkpoints will not resume as they are: {explained(error)}"
            )

    def _users_modules(self) -> set[str]:
        module: Any = self.lightning_module
        names = {type(each).__module__ for each in [module, *module.trainer.callbacks]}
        return {name for name in names if not name.startswith(("isotron.", "lightning."))}

    def wait_for_saved_tensors(self) -> None:
        """Wait until the checkpoint that is being written has read the weights and the optimizer's state."""
        if self._write is not None:
            self._write.wait_for_tensors()

    def finish_saving(self) -> None:
        """Waits for the checkpoint that is being written, if there is one, and raises its error."""
        if self._write is not None:
            self._write.finish()

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        folder = Path(checkpoint_path)
        manifest = check_checkpoint(folder, self.waiting)
        state = read_trainer_state(folder, self._users_modules())
        # The manifest of format 1 has no checksum of its own, but most of it stands in this file too.
        is_repeated = all(json.dumps(getattr(manifest, key)) == json.dumps(state.get(key)) for key in _IN_MANIFEST)
        if not is_repeated or not 0 <= manifest.optimizer_updates <= manifest.global_step:
            raise DamagedCheckpointError(f"{folder} is damaged: {MANIFEST} does not agree with {TRAINER_STATE}.")
        return {**state, "folder": folder}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.engine is not None
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        optimizer = self._optimizer if trainer.state.fn == TrainerFn.FITTING else None
        folder = checkpoint["folder"]
        if self.has_weights_of != folder:
            load_weights(folder, self.engine, optimizer)
        self.resumes_from = self.has_weights_of = None
        self.latest_metrics = dict(checkpoint["metrics"])
        if optimizer:
            load_moments(folder, self.engine, optimizer)
            optimizer.load_scaler_state(checkpoint["loss_scaler"])
            set_counters(trainer, checkpoint["global_step"], checkpoint["epoch"])
            trainer.num_sanity_val_steps = 0
        self.barrier()

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self.is_global_zero:
            atomic.retire(Path(filepath))

    @property
    def _optimizer(self) -> MegatronOptimizer | None:
        return next((each for each in self.optimizers if isinstance(each, MegatronOptimizer)), None)


def _count_logged_steps_from_one(trainer: Trainer) -> None:
    """Lightning would log what a callback gives to `log` under the number of the step before."""
    connector = trainer._logger_connector

    def log_metrics(metrics: Any, step: int | None = None) -> None:
        if metrics and step is None and "step" not in metrics and trainer.state.fn == TrainerFn.FITTING:
            metrics = {"epoch": trainer.current_epoch, **metrics}
            step = trainer.global_step
        type(connector).log_metrics(connector, metrics, step)

    vars(connector)["log_metrics"] = log_metrics


def set_counters(trainer: Trainer, steps: int, epochs: int) -> None:
    """Set Lightning's counters as if it had just taken `steps` steps itself."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for progress, count in (
        (epoch_loop.manual_optimization.optim_step_progress, steps),
        (epoch_loop.batch_progress, steps),
        (trainer.fit_loop.epoch_progress, epochs),
    ):
        for tracker in (progress.total, progress.current):
            tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), count))
    epoch_loop._batches_that_stepped = steps
