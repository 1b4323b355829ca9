"""Builds the Lightning Trainer that Isotron's models run under. Its strategy and its hooks only call the `Run`."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from isotron import atomic
from isotron.configs.job import Job, parse_job
from isotron.configs.predictions import prediction_configs
from isotron.configs.targets import build_target
from isotron.errors import IsotronError
from isotron.parallel.environment import configure_cuda
from isotron.process_state import quietly
from isotron.training.callbacks.checkpoints import BestStepOnly, Checkpointing, StopCheckpoint
from isotron.training.callbacks.monitors import ConfiguredEarlyStopping, RequireMonitored
from isotron.training.callbacks.progress import RunProgress
from isotron.training.callbacks.sample_losses import SampleLosses
from isotron.training.callbacks.task_metrics import TaskMetrics
from isotron.training.loggers.trackers import check_trackers
from isotron.training.loops import InterruptibleFitLoop, adapt_training_loop
from isotron.training.run import Run
from isotron.training.runtime import WRONG_TRAINER, runtime_of


class MegatronStrategy(DDPStrategy):
    """Turns off what megatron-core does instead, and forwards the rest to the `Run`."""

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


class RunHooks(Callback):
    """Calls the parts of a `Run` that concern its folder. A subclass of a model cannot drop a callback's hooks."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run.open_folder()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run.introduce()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run.stage != "fit":
            self._run.introduce()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run.stage != "fit":
            self._run.report()

    on_test_start = on_validation_start
    on_test_end = on_validation_end

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._run.folder.require_claim()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run.save_final_model()
        self._run.report()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run.close_folder()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._run.close_folder(exception)


class _SignalsOutsideTraining(_SignalConnector):
    """Leaves signals during training to `Interruption`. Lightning's handler would start a collective inside another."""

    def register_signal_handlers(self) -> None:
        if self.trainer.state.fn != "fit":
            super().register_signal_handlers()
        else:
            self.received_sigterm = False


class _Trainer(Trainer):
    """Starts each stage of its `Run`, and watches for signals and stalled ranks while the stage lasts."""

    def __init__(self, run: Run, has_folder: bool, callbacks: list[Callback], loggers: Iterable[Logger]) -> None:
        config, cluster = run.job.trainer, run.world.cluster
        has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if config.enable_progress_bar and not has_own_bar:
            callbacks = [*callbacks, RunProgress()]
        with quietly():  # Lightning's greeting describes settings that the run is about to replace.
            super().__init__(
                strategy=MegatronStrategy(run),
                accelerator=cluster.accelerator,
                devices=cluster.devices,
                num_nodes=cluster.num_nodes,
                callbacks=callbacks,
                logger=list(loggers) or False,
                log_every_n_steps=config.log_every_n_steps,
                num_sanity_val_steps=-1 if config.validate_at_start else 0,
                # The run sets its length and the validation interval, once it knows the length of an epoch.
                max_epochs=-1,
                check_val_every_n_epoch=None,
                val_check_interval=1,
                enable_progress_bar=config.enable_progress_bar or has_own_bar,
                enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
                enable_model_summary=False,
                enable_autolog_hparams=False,
                use_distributed_sampler=False,  # Every rank loads the whole global batch, and takes its own share.
                inference_mode=False,  # megatron-core reuses buffers between validation and training.
            )
        self._has_folder = has_folder
        if has_folder:
            self.fit_loop = InterruptibleFitLoop(self, run.interruption, run.metrics)
            self._signal_connector = _SignalsOutsideTraining(self)
        adapt_training_loop(self)

    def fit(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Train a model. Where Lightning takes dataloaders, this takes records, which replace the config's files."""
        run = run_of(self)
        with (
            run.given(runtime_of(model), {"train": train_dataloaders, "validation": val_dataloaders}, is_training=True),
            run.interruption.catching_signals(self) if self._has_folder else nullcontext(),
            run.world.watched(),
        ):
            super().fit(model, None, None, *args, **kwargs)

    def validate(self, model: LightningModule | None = None, dataloaders: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = run_of(self)
        with run.given(runtime_of(model or self.lightning_module), {"validation": dataloaders}), run.world.watched():
            return super().validate(model, None, *args, **kwargs)

    def test(self, model: LightningModule | None = None, dataloaders: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = run_of(self)
        with run.given(runtime_of(model or self.lightning_module), {"test": dataloaders}), run.world.watched():
            return super().test(model, None, *args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise IsotronError(
            "trainer.predict is not supported. Call the model's own method, such as model.generate, model.classify, "
            "model.tag or model.embed. For a file of records, run isotron predict MODEL INPUT OUTPUT."
        )

    def _run(self, model: LightningModule, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = run_of(self)
        run.begin(self, runtime_of(model), TrainerFn(self.state.fn).value, Path(ckpt_path) if ckpt_path else None)
        if self._has_folder:  # Lightning opens the loggers before it calls any callback.
            run.loggers.take_over(self)
        return super()._run(model, ckpt_path, *args, **kwargs)


def build_trainer(
    cfg: Mapping[Any, Any], *, callbacks: Iterable[Callback] = (), loggers: Iterable[Logger] = ()
) -> Trainer:
    """Build a Trainer for a recipe's whole config, with its run folder, checkpoints and resuming.

    `callbacks` and `loggers` are added to Isotron's own.
    """
    job = parse_job(cfg)
    configure_cuda(job)
    if job.note:
        logging.getLogger("isotron").info(job.note)
    return job_trainer(job, callbacks, loggers)


def job_trainer(
    job: Job, callbacks: Iterable[Callback] = (), loggers: Iterable[Logger] = (), may_resume: bool = True
) -> Trainer:
    """Build a Trainer with a run folder. `may_resume` is false for one that will only validate or test."""
    check_trackers(job.exp_manager)
    run = Run(job, may_resume)
    return _Trainer(run, True, [*callbacks, *_run_callbacks(run)], loggers)


def bare_trainer(job: Job, callbacks: Iterable[Callback] = (), loggers: Iterable[Logger] = ()) -> Trainer:
    """Build a Trainer that has no run folder and writes nothing of its own."""
    return _Trainer(Run(job, may_resume=False), False, list(callbacks), loggers)


def _run_callbacks(run: Run) -> list[Callback]:
    """List the config's callbacks and then Isotron's, in the order in which Lightning must call them."""
    job, manager = run.job, run.job.exp_manager
    entries = job.trainer.callback_entries()
    callbacks = [build_target(key, entry, Callback, (nn.Module,)) for key, entry in entries.items()]
    callbacks += [RunHooks(run), run.interruption]
    if any(config.generates for config in prediction_configs(job.model.data).values()):
        callbacks.append(TaskMetrics(run))
    if manager.create_early_stopping_callback:
        callbacks.append(ConfiguredEarlyStopping(manager.early_stopping_callback_params))
    if job.write_sample_losses:
        callbacks.append(SampleLosses(lambda: run.folder.path))
    saving = [Checkpointing(run)] if manager.create_checkpoint_callback else [BestStepOnly(run), StopCheckpoint(run)]
    return [*callbacks, *saving, RequireMonitored()]
