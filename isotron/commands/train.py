"""`isotron train` runs or resumes a job, and prints a summary of the result."""

import sys
import time
from datetime import timedelta
from statistics import median

from lightning.pytorch import Trainer

from isotron.commands.console import configure_console, output
from isotron.commands.launch.jobs import launch, open_run
from isotron.configs.job import Job
from isotron.configs.predictions import prediction_configs
from isotron.runs.stored_run import comparable, logged_names, read_metrics
from isotron.training.callbacks.monitors import reason_for_stopping
from isotron.training.callbacks.task_metrics import predictions_files
from isotron.training.run import Run


def main(job: Job) -> None:
    launch(job, "fit", train)


def train(job: Job) -> None:
    configure_console()
    started = time.monotonic()
    run, model = open_run(job)
    trainer = model.trainer
    trainer.fit(model)
    if trainer.is_global_zero:
        _summarise(job, run, trainer, timedelta(seconds=round(time.monotonic() - started)))
    if run.interruption.was_signalled:
        sys.exit()  # Or a sweep would go on to its next job.


def _summarise(job: Job, run: Run, trainer: Trainer, elapsed: timedelta) -> None:
    if not run.start.has_work:
        state, key = "is", "trainer.max_steps"
        if run.start.stopped_early:
            state, key = "stopped early", "exp_manager.early_stopping_callback_params.patience"
        output.print(f"Nothing to do: the run {state} at step {trainer.global_step}. Raise {key} to go on.")
        kept = f", of step {run.kept.step}," if run.kept else ""
        output.print(f"Its model{kept} is {run.folder.model}")
        return
    if run.interruption.happened:
        output.print(f"Stopped at step {trainer.global_step} of {trainer.max_steps}. Run the same command to resume.")
        return
    if trainer.global_step >= trainer.max_steps:
        output.print(f"Finished at step {trainer.global_step} after {elapsed}.")
    else:
        reason = reason_for_stopping(trainer) or "a callback asked for it"
        output.print(f"Stopped early at step {trainer.global_step} of {trainer.max_steps} after {elapsed}: {reason}.")
    rows = comparable(run.folder.path, read_metrics(run.folder.path))
    task_metrics = prediction_configs(job.model.data)["validation"].main_values(logged_names(rows))
    for name in ("reduced_train_loss", "val_loss", *task_metrics):
        if values_logged := [row[name] for row in rows if name in row]:
            output.print(f"  {name:18}  {values_logged[0]:.4f} -> {values_logged[-1]:.4f}")
    if speeds := [row["tokens_per_second"] for row in rows if "tokens_per_second" in row]:
        output.print(f"  {'tokens_per_second':18}  {median(speeds):,.0f} (median)")
    for path in predictions_files(trainer):
        output.print(f"  {'predictions':18}  {path}")
    if kept_step := run.kept:
        output.print(f"  {'kept':18}  step {kept_step.step}, with the best {kept_step.monitor}: {kept_step.value:.4f}")
    output.print(f"  {'model':18}  {run.folder.model}")
