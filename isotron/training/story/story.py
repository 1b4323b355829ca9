"""Tells a run's story. `Run` calls these methods on every rank, and only rank 0 prints or writes."""

import time
from datetime import timedelta

from isotron.configs.data import CorpusData
from isotron.runs.folder import RunFolder
from isotron.runs.stored_run import comparable, read_metrics
from isotron.tasks.embed import EmbedTask
from isotron.training.runtime import Runtime
from isotron.training.saving import KeptStep
from isotron.training.start import Start
from isotron.training.story import opening
from isotron.training.story.history import curves_of
from isotron.training.story.overfitting import curve_warnings
from isotron.training.story.summary import Summary, headline, summarise
from isotron.training.world import World


class Story:
    def __init__(self, world: World) -> None:
        self._world = world
        self._began = time.monotonic()
        self._holds_warnings = False
        self.summary: Summary | None = None
        """The result of the latest training. Like `warnings`, it is set only on rank 0."""
        self.warnings: list[str] = []

    def hold_warnings(self) -> None:
        """Leave the final warnings to the caller, who prints them below the results."""
        self._holds_warnings = True

    def introduce(self, runtime: Runtime, folder: RunFolder, start: Start) -> None:
        """Print the model and the hardware, and any training that is about to start."""
        trainer, engine = runtime.trainer, runtime.engine
        is_training = trainer.state.fn == "fit"
        parameters = opening.count_parameters(engine)
        if not trainer.is_global_zero:
            return
        model = opening.model_settings(runtime, self._world.cluster)
        notes = [*runtime.budgeting.notes(engine, is_training), *engine.backend.notes(runtime.config)]
        work = opening.adapter_settings(runtime)
        if start.last_step and start.has_work:
            work = opening.training_settings(runtime, start.last_step, parameters)
        for line in (*model, *notes, *work, f"Run folder: {folder.path}"):
            runtime.inform(str(line))
        if is_training and trainer.early_stopping_callbacks and not runtime.data.evaluation("validation"):
            runtime.warn("Nothing is validated, so early stopping has no effect.")

    def end_training(
        self, runtime: Runtime, folder: RunFolder, start: Start, kept: KeptStep | None, is_interrupted: bool
    ) -> None:
        if not runtime.trainer.is_global_zero:
            return
        rows = comparable(folder.path, read_metrics(folder.path))
        curves = curves_of(rows, with_perplexity=isinstance(runtime.config.data, CorpusData))
        elapsed = timedelta(seconds=round(time.monotonic() - self._began)) if start.has_work else None
        ending = headline(runtime.trainer, is_interrupted, elapsed)
        self.summary = summarise(runtime, folder, curves, ending, kept, not is_interrupted)
        self.warnings = list(curve_warnings(curves, self.summary, isinstance(runtime.spec.task, EmbedTask)))
        for warning in () if self._holds_warnings else self.warnings:
            runtime.warn(warning)
