"""Builds the Lightning Trainer that Isotron's models run under."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from isotron.configs.job import Job, parse_job
from isotron.convert.checkpoint.manifest import Manifest, is_checkpoint
from isotron.models.base import runtime_of
from isotron.parallel.environment import configure_cuda
from isotron.quiet import quietly
from isotron.training.callbacks.interruption import Interruption
from isotron.training.callbacks.progress import RunProgress
from isotron.training.loops import InterruptibleFitLoop
from isotron.training.run import Run
from isotron.training.strategy import MegatronStrategy


class _SignalsOutsideTraining(_SignalConnector):
    """Leaves training to `Interruption`. Lightning's handler would start a collective in the middle of another."""

    def register_signal_handlers(self) -> None:
        if self.trainer.state.fn != "fit":
            super().register_signal_handlers()
        else:
            self.received_sigterm = False


class _Trainer(Trainer):
    def __init__(self, *, strategy: MegatronStrategy, callbacks: list[Callback], **settings: Any) -> None:
        super().__init__(strategy=strategy, callbacks=callbacks, **settings)
        self._watched = strategy.watched
        self._interruption = next((each for each in callbacks if isinstance(each, Interruption)), None)
        if self._interruption is not None:
            self.fit_loop = InterruptibleFitLoop(self, self._interruption)
            self._signal_connector = _SignalsOutsideTraining(self)

    def fit(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        with self._interruption.catching_signals(self) if self._interruption else nullcontext(), self._watched():
            # Lightning would open `ckpt_path` only once the data is read, which is too late for its labels.
            if ckpt_path is not None and is_checkpoint(folder := Path(ckpt_path)):
                runtime_of(model).take_labels_from(Manifest.read(folder).identity)
            super().fit(model, train_dataloaders, val_dataloaders, datamodule, ckpt_path, *args, **kwargs)

    def validate(self, *args: Any, **kwargs: Any) -> Any:
        with self._watched():
            return super().validate(*args, **kwargs)

    def test(self, *args: Any, **kwargs: Any) -> Any:
        with self._watched():
            return super().test(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        """Divert the loggers first, since Lightning opens them before it calls any callback."""
        for callback in self.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Run):
                callback.loggers.take_over(self)
        return super()._run(*args, **kwargs)


def build_trainer(
    cfg: Mapping[Any, Any], *, callbacks: Iterable[Callback] = (), loggers: Iterable[Logger] = ()
) -> Trainer:
    """A Trainer for a recipe's whole config, with its run folder, checkpoints and resuming.

    `callbacks` and `loggers` are added to Isotron's own.
    """
    job = parse_job(cfg)
    configure_cuda(job)
    if job.note:
        logging.getLogger("isotron").info(job.note)
    return bare_trainer(job, [*callbacks, *Run(job).callbacks()], loggers)


def bare_trainer(job: Job, callbacks: Iterable[Callback] = (), loggers: Iterable[Logger] = ()) -> Trainer:
    """A Trainer that writes nothing of its own."""
    config = job.trainer
    strategy = MegatronStrategy(job)
    callbacks = list(callbacks)
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if config.enable_progress_bar and not has_own_bar:
        callbacks.append(RunProgress())
    with quietly():  # Lightning's greeting describes settings that the model is about to replace.
        return _Trainer(
            strategy=strategy,
            accelerator=strategy.cluster.accelerator,
            devices=strategy.cluster.devices,
            num_nodes=strategy.cluster.num_nodes,
            callbacks=callbacks,
            logger=list(loggers) or False,
            log_every_n_steps=config.log_every_n_steps,
            num_sanity_val_steps=-1 if config.validate_at_start else 0,
            # The model sets the run's length and the validation interval, once it knows the length of an epoch.
            max_epochs=-1,
            check_val_every_n_epoch=None,
            val_check_interval=1,
            enable_progress_bar=config.enable_progress_bar or has_own_bar,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
            enable_model_summary=False,
            enable_autolog_hparams=False,
            use_distributed_sampler=False,  # Every rank loads the whole global batch, and cuts out its share.
            inference_mode=False,  # megatron-core reuses buffers between validation and training.
        )
