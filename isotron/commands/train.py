"""`isotron train` runs or resumes a job, and prints a summary of the result."""

import sys

from isotron.commands.console import configure_console, output
from isotron.commands.launch.jobs import launch, open_run
from isotron.configs.job import Job
from isotron.training.callbacks.task_metrics import predictions_files
from isotron.training.run import Run


def main(job: Job) -> None:
    launch(job, "fit", train)


def train(job: Job) -> None:
    configure_console()
    run, model = open_run(job)
    run.story.hold_warnings()
    model.trainer.fit(model)
    if model.trainer.is_global_zero:
        for line in _result(run):
            output.print(line)
        for warning in run.story.warnings:
            run.runtime.warn(warning)
    if run.interruption.was_signalled:
        sys.exit()  # Or a sweep would go on to its next job.


def _result(run: Run) -> list[str]:
    if not run.start.has_work:
        state, key = "is", "trainer.max_steps"
        if run.start.stopped_early:
            state, key = "stopped early", "exp_manager.early_stopping_callback_params.patience"
        kept = f", of step {run.kept.step}," if run.kept else ""
        return [
            f"Nothing to do: the run {state} at step {run.trainer.global_step}. Raise {key} to go on.",
            f"Its model{kept} is {run.folder.model}",
            *([f"Its report is {run.story.report}"] if run.story.report else []),
        ]
    assert run.story.summary is not None
    files = [("predictions", path) for path in predictions_files(run.trainer)]
    return run.story.summary.lines([*files, ("report", run.story.report)] if run.story.report else files)
