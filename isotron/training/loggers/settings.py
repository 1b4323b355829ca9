"""Hands a run's settings to its loggers, whoever made them."""

from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger

from isotron.configs.job import Job
from isotron.runs.stored_run import public_settings


def settings_of(job: Job, chosen: dict[str, Any]) -> dict[str, Any]:
    """Give the settings under their dotted keys, with the `chosen` values of those that were left to the model.

    The trackers' own arguments are left out, since they say only where the metrics go.
    """
    return {key: value for key, value in public_settings(job).items() if "_logger_kwargs" not in key} | chosen


def log_settings(logger: Logger, settings: dict[str, Any]) -> None:
    logger.log_hyperparams(_new_to_mlflow(logger, settings) if isinstance(logger, MLFlowLogger) else dict(settings))


def _new_to_mlflow(logger: MLFlowLogger, settings: dict[str, Any]) -> dict[str, Any]:
    """MLflow never changes a parameter, so what a resumed run changes becomes a tag."""
    client = logger.experiment
    run_id = logger.run_id
    assert run_id is not None
    stored = client.get_run(run_id).data
    for key in settings.keys() & stored.params.keys():
        tag = f"changed.{key}"
        value = str(settings[key])[:250]  # As Lightning cuts a parameter.
        if value != stored.tags.get(tag, stored.params[key]):
            client.set_tag(run_id, tag, value)
    return {key: value for key, value in settings.items() if key not in stored.params}
