"""Lightning's TensorBoard logger, writing at once. TensorBoard's own thread would meet a full disk with a traceback."""

import io
import logging
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import hparams
from torch.utils.tensorboard.writer import FileWriter, SummaryWriter

from isotron.training.loggers.log_file import LogFile


class TensorBoardFile(TensorBoardLogger):
    def __init__(self, folder: Path, purge_step: int | None) -> None:
        """TensorBoard forgets what earlier files say of `purge_step` and the steps after it."""
        super().__init__(folder, "", "", default_hp_metric=False)
        self._purge_step = purge_step

    @property
    def experiment(self) -> Any:
        if getattr(rank_zero_only, "rank", 0) == 0 and self._experiment is None:
            self._experiment = _SummaryWriter(self.log_dir, purge_step=self._purge_step)
        return super().experiment

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning would write them only together with a made-up value of some metric."""
        values = {key: value if isinstance(value, int | float) else str(value) for key, value in params.items()}
        try:
            summaries = hparams(values, dict.fromkeys(("val_loss", "reduced_train_loss")))
        except (ValueError, OverflowError) as error:  # Such as a file name that is not UTF-8.
            logging.getLogger("isotron").warning(f"TensorBoard did not take the run's settings: {error}")
            return
        for summary in summaries:
            self.experiment._get_file_writer().add_summary(summary)

    def save(self) -> None:
        with suppress(OSError):  # It only adds an empty hparams.yaml.
            super().save()


class _SummaryWriter(SummaryWriter):
    file_writer: Any
    all_writers: Any

    def _get_file_writer(self) -> Any:
        if self.file_writer is None:
            self.file_writer = FileWriter.__new__(FileWriter)
            self.file_writer.event_writer = _EventFile(Path(self.log_dir))
            self.file_writer.add_event(Event(file_version="brain.Event:2"))
            if self.purge_step is not None:
                self.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), self.purge_step)
                self.purge_step = None
            self.all_writers = {self.log_dir: self.file_writer}
        return self.file_writer


class _EventFile(LogFile):
    def __init__(self, folder: Path) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # Files are read in the order of their names.
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{socket.gethostname()}.{os.getpid()}"
        super().__init__(folder / name)

    def get_logdir(self) -> str:
        return str(self.path.parent)

    def add_event(self, event: Any) -> None:
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        self.append(record.getvalue())

    def close(self) -> None:
        self.flush()
