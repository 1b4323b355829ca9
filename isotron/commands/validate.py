"""`isotron validate` scores a model on the validation or the test set, and prints the metrics."""

from isotron.commands.console import configure_console, output
from isotron.commands.launch.jobs import launch, open_run
from isotron.configs.job import Job
from isotron.training.callbacks.sample_losses import FILE_NAME
from isotron.training.callbacks.task_metrics import predictions_files


def main(job: Job) -> None:
    launch(job, "test" if job.split == "test" else "validate", validate)


def validate(job: Job) -> None:
    configure_console()
    run, model = open_run(job, "validate")
    trainer = model.trainer
    run.story.hold_warnings()
    (trainer.test if job.split == "test" else trainer.validate)(model, verbose=False)
    if trainer.is_global_zero:
        metrics = dict(run.metrics.latest)
        del metrics["global_step"]
        width = max(map(len, metrics))
        for name, value in metrics.items():
            output.print(f"{name:{width}}  {value if isinstance(value, int) else format(value, '.6f')}")
        for path in predictions_files(trainer):
            output.print(f"Predictions: {path}")
        if job.write_sample_losses:
            output.print(f"Each sample's loss, the worst first: {run.folder.path / FILE_NAME}")
        if run.story.report:
            run.runtime.inform(f"Report: {run.story.report}")
        for warning in run.story.warnings:
            run.runtime.warn(warning)
