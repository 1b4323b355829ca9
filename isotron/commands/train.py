"""`isotron train`"""

import time
from collections.abc import Sequence
from datetime import timedelta
from statistics import median
from typing import Any

from isotron.commands.console import configure_console, output
from isotron.commands.hydra_app import run_app
from isotron.configs.job import Job, parse_job
from isotron.errors import IsotronError


def main(arguments: Sequence[str]) -> None:
    run_app("train", arguments, _launch)


def _launch(job: Job) -> None:
    if job.split != "validation":
        raise IsotronError("split chooses what `isotron validate` scores. Training has no use for it.")
    configure_console()
    from isotron.commands.jobs import launch

    launch(job, "fit", train)


def train(values: dict[str, Any]) -> None:
    configure_console()
    from isotron.commands.jobs import open_run
    from isotron.training.metrics_file import read_metrics

    started = time.monotonic()
    run, model = open_run(parse_job(values))
    trainer = model.trainer
    trainer.fit(model)
    if not trainer.is_global_zero:
        return

    if run.interruption.happened:
        saved = "Run the same command to resume" if run.folder.checkpoints.exists() else "Checkpoints are off"
        output.print(f"Stopped at step {trainer.global_step} of {trainer.max_steps}. {saved}.")
        return
    elapsed = timedelta(seconds=round(time.monotonic() - started))
    output.print(f"Finished at step {trainer.global_step} after {elapsed}.")
    rows = read_metrics(run.folder.path)
    for name in ("reduced_train_loss", "val_loss"):
        if values_logged := [row[name] for row in rows if name in row]:
            output.print(f"  {name:18}  {values_logged[0]:.4f} -> {values_logged[-1]:.4f}")
    if speeds := [row["tokens_per_second"] for row in rows if "tokens_per_second" in row]:
        output.print(f"  {'tokens_per_second':18}  {median(speeds):,.0f} (median)")
    output.print(f"  {'model':18}  {run.folder.model}")
