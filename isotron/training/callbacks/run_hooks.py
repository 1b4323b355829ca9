"""Calls the parts of a `Run` that concern its folder."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from isotron.training.run import Run


class RunHooks(Callback):
    """These hooks belong to a callback, so that a user's subclass of a model cannot drop them by accident."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run.open_folder()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run.introduce()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run.stage != "fit":
            self._run.introduce()

    on_test_start = on_validation_start

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._run.folder.require_claim()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run.save_final_model()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run.close_folder()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._run.close_folder(exception)
