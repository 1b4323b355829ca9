"""Lightning's TensorBoard logger, made to survive a full disk."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat import tf
from torch.utils.tensorboard.summary import hparams

from isotron.training.loggers.log_file import LogFile


class TensorBoardFile(TensorBoardLogger):
    def __init__(self, folder: Path, purge_step: int | None) -> None:
        """Log to `folder`. TensorBoard discards what earlier files hold from `purge_step` on."""
        super().__init__(folder, "", "", default_hp_metric=False, purge_step=purge_step)

    @property
    def experiment(self) -> Any:
        if self._experiment is not None:
            return self._experiment
        # One failed write ends the writer's thread for good, so it gets a file that never fails.
        with patch.object(tf.io.gfile, "GFile", lambda name, mode: LogFile(Path(name))):
            return super().experiment

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        self.experiment.flush()  # A killed run must not lose steps that its checkpoint has.

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Write the settings alone. Lightning would add a made-up value of some metric."""
        values = {key: value if isinstance(value, int | float) else str(value) for key, value in params.items()}
        try:
            summaries = hparams(values, dict.fromkeys(("val_loss", "reduced_train_loss")))
        except (ValueError, OverflowError) as error:  # A file name that is not UTF-8, for example.
            logging.getLogger("isotron").warning(f"TensorBoard did not take the run's settings: {error}")
            return
        for summary in summaries:
            self.experiment.file_writer.add_summary(summary)

    def finalize(self, status: str) -> None:
        super().finalize(status)
        # A closed writer would reopen by itself, with an ordinary file.
        self._experiment, self._kwargs = None, {}

    def save(self) -> None:
        with suppress(OSError):  # This only adds an empty hparams.yaml.
            super().save()
