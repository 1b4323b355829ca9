"""Tells a run's story. `Run` calls these methods on every rank, and only rank 0 prints or writes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from isotron.configs.corpus_data import CorpusData
from isotron.errors import IsotronError, counted, first_line
from isotron.runs.folder import RunFolder
from isotron.runs.stored_run import comparable, model_dependent_values, public_settings, read_metrics
from isotron.tasks.embed import EmbedTask
from isotron.tasks.labelled_task import LabelledTask
from isotron.training.callbacks.interruption import Interruption
from isotron.training.runtime import Runtime
from isotron.training.saving import KeptStep, may_have_lost_best_step
from isotron.training.start import Start
from isotron.training.story import opening
from isotron.training.story.charts import charts
from isotron.training.story.classes import class_results
from isotron.training.story.collapse import collapse_warning, missed_classes_warning
from isotron.training.story.final_scores import ScoringStoppedError, score_final_model
from isotron.training.story.history import TRAINING_LOSS, Curve, curves_of, first_value, last_value, task_metrics
from isotron.training.story.overfitting import curve_warnings
from isotron.training.story.report import Report, Score
from isotron.training.story.scored_set import ScoredSet
from isotron.training.story.summary import Summary, headline, summarise
from isotron.training.story.text import number
from isotron.training.story.worst_samples import quotes
from isotron.training.world import World

REPORT_FILE = "report.html"


class Story:
    _runtime: Runtime
    _folder: RunFolder
    _start: Start

    def __init__(self, world: World, interruption: Interruption) -> None:
        self._world = world
        self._interruption = interruption
        self._began = time.monotonic()
        self._holds_warnings = False
        self._settings: list[opening.Setting] = []
        self._scored: ScoredSet | None = None
        self.summary: Summary | None = None
        """The result of the latest training. Like the two fields below, it is set only on rank 0."""
        self.warnings: list[str] = []
        self.report: Path | None = None

    def hold_warnings(self) -> None:
        """Leave the final warnings to the caller, who prints them below the results."""
        self._holds_warnings = True

    def introduce(self, runtime: Runtime, folder: RunFolder, start: Start) -> None:
        """Begin a stage. Print the model and the hardware, and any training that is about to start."""
        self._runtime, self._folder, self._start = runtime, folder, start
        self._scored, self.warnings, self.report = None, [], None
        trainer, engine = runtime.trainer, runtime.engine
        is_training = trainer.state.fn == "fit"
        parameters = opening.count_parameters(engine)
        if not trainer.is_global_zero:
            return
        model = opening.model_settings(runtime, self._world.cluster)
        notes = [*runtime.budgeting.notes(engine, is_training), *engine.backend.notes(runtime.config)]
        adapters = opening.adapter_settings(runtime)
        work = opening.training_settings(runtime, start.last_step, parameters) if start.last_step else adapters
        self._settings = [*model, *work]
        for line in (*model, *notes, *(work if start.has_work else adapters), f"Run folder: {folder.path}"):
            runtime.inform(str(line))
        if is_training and trainer.early_stopping_callbacks and not runtime.data.evaluation("validation"):
            runtime.warn("Nothing is validated, so early stopping has no effect.")

    def remember(self, scored: ScoredSet) -> None:
        """Keep the results of a validation or a test that has run to its end."""
        self._scored = scored

    def end_training(self, kept: KeptStep | None) -> None:
        """Summarise the run, and report on the weights that its model holds."""
        if not self._start.has_work and not self._world.on_first_rank(self._needs_another_report):
            return
        failure = None if self._interruption.happened else self._score_final_model(kept)
        self._world.on_first_rank(lambda: self._tell_training(kept, failure))

    def end_scoring(self, metrics: Mapping[str, float]) -> None:
        """Report on a validation or a test outside training, whose results are `metrics`."""
        self._world.on_first_rank(lambda: self._tell_scoring(metrics))

    def _needs_another_report(self) -> bool:
        """Tell whether a run that had ended has no report of its model, as after a kill or a new choice of step."""
        report, model = self._folder.path / REPORT_FILE, self._folder.model
        is_current = report.exists() and model.exists() and report.stat().st_mtime >= model.stat().st_mtime
        return not is_current and not may_have_lost_best_step(self._folder)

    def _score_final_model(self, kept: KeptStep | None) -> str | None:
        """Score the weights that the model holds. Return the reason if that fails, which costs only the report."""
        step = kept.step if kept else self._runtime.trainer.global_step
        try:
            self._scored = score_final_model(self._runtime, step, self._scored, self._interruption.is_wanted)
        except Exception as error:
            if self._world.has_other_ranks and not isinstance(error, ScoringStoppedError):
                raise  # The other ranks may be waiting for this one in a collective.
            return first_line(error)
        return None

    def _tell_training(self, kept: KeptStep | None, failure: str | None) -> None:
        runtime, folder, is_interrupted = self._runtime, self._folder, self._interruption.happened
        curves = self._curves(comparable(folder.path, read_metrics(folder.path)))
        elapsed = timedelta(seconds=round(time.monotonic() - self._began)) if self._start.has_work else None
        ending = headline(runtime.trainer, is_interrupted, elapsed)
        summary = self.summary = summarise(runtime, folder, curves, ending, kept, not is_interrupted)
        self.warnings = list(curve_warnings(curves, summary, isinstance(runtime.spec.task, EmbedTask)))
        with self._reporting(folder.path / REPORT_FILE) as path:
            if failure is not None:
                raise IsotronError(failure)
            if not is_interrupted:  # Its latest validation may be of weights that had yet to learn anything.
                self._check_for_collapse(runtime.config.optim.lr)
            own_metrics = [name for name in summary.metrics if name not in (TRAINING_LOSS, "val_loss")]
            step = self._scored.step if self._scored else summary.last.step
            self._report(
                headline=ending,
                scores=[_score(name, curve, summary.model_step) for name, curve in summary.metrics.items()],
                places=list(summary.places()),
                charts=charts(curves, own_metrics, summary.best_step),
                weights=f"the weights of step {step:,}" + ("" if is_interrupted else ", which the model holds"),
            ).write(path)

    def _tell_scoring(self, metrics: Mapping[str, float]) -> None:
        runtime, folder, scored = self._runtime, self._folder, self._scored
        assert scored is not None
        prefix = "test" if scored.split == "test" else "val"
        curves = self._curves([dict(metrics)])
        names = [f"{prefix}_loss", *task_metrics(curves, prefix, runtime.evaluation_loader.dropped)]
        name = f"report-{scored.split}.html" if folder.is_training else REPORT_FILE  # Keep the training's own report.
        with self._reporting(folder.path / name) as path:
            self._check_for_collapse(None)
            self._report(
                headline=f"Scored {counted(scored.samples, f'{scored.split} sample')}.",
                scores=[Score(name, last_value(curves[name])) for name in names if name in curves],
                weights="the weights that were scored",
            ).write(path)

    def _curves(self, rows: list[dict[str, Any]]) -> dict[str, Curve]:
        return curves_of(rows, with_perplexity=isinstance(self._runtime.config.data, CorpusData))

    def _check_for_collapse(self, learning_rate: float | None) -> None:
        task, scored = self._runtime.spec.task, self._scored
        if isinstance(task, LabelledTask) and scored and scored.outputs:
            warning = collapse_warning(task, scored, learning_rate) or missed_classes_warning(task, scored)
            self.warnings[:0] = filter(None, [warning])

    def _report(self, **results: Any) -> Report:
        runtime, scored, task = self._runtime, self._scored, self._runtime.spec.task
        outputs = scored.outputs if scored else []
        return Report(
            recipe=runtime.job.recipe,
            folder=self._folder.path,
            warnings=self.warnings,
            scored=scored,
            classes=class_results(task, outputs) if outputs and isinstance(task, LabelledTask) else None,
            quotes=quotes(scored, runtime) if scored else [],
            settings=self._settings,
            config=public_settings(runtime.job) | model_dependent_values(runtime.config),
            **results,
        )

    @contextmanager
    def _reporting(self, path: Path) -> Iterator[Path]:
        """Turn any failure to make the report into a warning, since the run's real results are saved by now."""
        try:
            yield path
            self.report = path
        except Exception as error:
            self.warnings.append(f"{path} was not written: {first_line(error)}")
        for warning in () if self._holds_warnings else self.warnings:
            self._runtime.warn(warning)


def _score(name: str, curve: Curve, model_step: int | None) -> Score:
    """Give a metric's value for the step that the model holds, or else its latest, beside its first."""
    step = model_step if model_step is not None and model_step in curve else max(curve)
    note = f"from {number(first_value(curve))} at step {min(curve):,}" if min(curve) < step else ""
    return Score(name, curve[step], note)
