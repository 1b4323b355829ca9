"""Builds a job's trainer and model for `train` and `validate`, on as many ranks as the job asks for."""

import gc
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest.mock import patch

from lightning.pytorch import Trainer

from isotron import models
from isotron.commands.launch.ranks import run_on_ranks
from isotron.configs.job import RECIPES, Job
from isotron.errors import IsotronError
from isotron.models.base import MegatronModel
from isotron.parallel.cluster import Cluster
from isotron.process_state import redact_output
from isotron.training.run import Run
from isotron.training.runtime import runtime_of
from isotron.training.signals import handled
from isotron.training.trainer import job_trainer, run_of


def model_class(job: Job) -> type[MegatronModel]:
    return getattr(models, RECIPES[job.recipe].model_class)


def build_model(job: Job, trainer: Trainer) -> MegatronModel:
    return model_class(job)(job.values["model"], trainer)


def open_run(job: Job, stage: str = "fit") -> tuple[Run, MegatronModel]:
    trainer = job_trainer(job, may_resume=stage == "fit")
    redact_output()  # Again, because wandb has now been imported, and it uploads what is printed.
    return run_of(trainer), build_model(job, trainer)


def launch(job: Job, stage: str, on_each_rank: Callable[[Job], None]) -> None:
    """Run a stage on the job's ranks. Outside the trainer there is nothing to save, so a signal ends a fit at once."""
    with handled((signal.SIGTERM, signal.SIGINT) if stage == "fit" else (), lambda *_: sys.exit()):
        cluster = Cluster.resolve(job.trainer)
        if not cluster.must_start_ranks:
            on_each_rank(job)
            return
        with muted():  # Rank 0 will give the warnings.
            _preflight(job, stage)
        gc.collect()  # This process only waits from here on, so free the data.
        if run_on_ranks(on_each_rank, cluster.world_size, job):
            if stage != "fit":
                raise IsotronError("A signal came before there was a result.")
            sys.exit()  # Or a sweep would go on to its next job.


def _preflight(job: Job, stage: str) -> None:
    run, model = open_run(job, stage)
    run.begin(model.trainer, runtime_of(model), stage)
    run.preflight()


def muted() -> AbstractContextManager[object]:
    return patch.object(logging.getLogger("isotron"), "disabled", True)
