"""Generates an answer for each scored sample, reports metrics of the answers, and writes them to a file."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from isotron.configs.predictions import prediction_configs
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.records.dataset import metadata_by_origin
from isotron.data.samples import Dataset, Sample
from isotron.errors import first_few
from isotron.parallel.groups import on_first_rank
from isotron.tasks.text_metrics import TextMetric
from isotron.training.predictions import (
    Prediction,
    ReferenceAnswers,
    predict,
    predictions_path,
    prompts_at_once,
    write_predictions,
)
from isotron.training.run import Run
from isotron.training.runtime import Runtime, runtime_of
from isotron.training.sample_rows import gather_rows, samples_to_answer

_Place = tuple[str, int, int]
"""A sample's dataset, its batch, and its index in the batch."""
_DECODING_BATCHES_HELD = 4
"""Prompts wait until they fill this many batches, so that each batch can be made of similar lengths."""


class TaskMetrics(Callback):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._configs = configs = prediction_configs(run.job.model.data)
        self._metrics = {
            split: [TextMetric(name, f"model.data.{split}_ds.metric.name") for name in config.metric_names]
            for split, config in configs.items()
        }
        self._warned: set[tuple[str, str]] = set()
        self._references = cache(ReferenceAnswers)
        self._metadata = cache(metadata_by_origin)  # A long run must not depend on its files staying where they are.
        self.written: list[Path] = []
        """The files of predictions that rank 0 wrote last."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        runtime = runtime_of(pl_module)
        if self._configs["validation"].generates and runtime.data.evaluation("validation") is None:
            runtime.warn("Nothing is validated, so model.data.validation_ds gives no metric and no predictions.")

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._split = "test" if trainer.testing else "validation"
        self._config = self._configs[self._split]
        self._datasets: dict[str, Dataset] = {}
        self._waiting: dict[_Place, Sample] = {}
        self._answered: dict[_Place, Prediction] = {}

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: GlobalBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not self._config.generates:
            return
        runtime = runtime_of(pl_module)
        name = batch.dataset_name
        if name not in self._datasets or len(self._waiting) >= _DECODING_BATCHES_HELD * prompts_at_once(runtime):
            self._answer_waiting(runtime)
        self._datasets[name] = batch.datasets[0]
        for number in samples_to_answer(batch, runtime.engine):
            if not batch.lazy[number].is_masked:  # It has no label, and does not count in the loss either.
                self._waiting[name, batch_idx, number] = batch.samples[number]

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._config.generates:
            return
        runtime = runtime_of(pl_module)
        self._answer_waiting(runtime)
        self._run.interruption.abandon_if_wanted(trainer)  # A stop may have cut the answers short.
        answered = sorted(gather_rows(self._answered, runtime.engine).items())
        by_dataset = {name: [each for place, each in answered if place[0] == name] for name in self._datasets}
        # Score on one rank and in the files' order, so that the value cannot depend on the layout.
        if metrics := on_first_rank(lambda: self._report(by_dataset, runtime), runtime.engine.groups.waiting):
            self._run.metrics.record(trainer, metrics, to_loggers=True)

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _answer_waiting(self, runtime: Runtime) -> None:
        """Generate answers for the waiting prompts, which all come from one dataset."""
        if self._waiting:
            dataset = self._datasets[next(iter(self._waiting))[0]]
            references = self._references(dataset, runtime.spec.tokenizer)
            samples, limit = list(self._waiting.values()), self._config.max_new_tokens
            predictions = predict(runtime, samples, references, limit, self._run.interruption.is_wanted)
            self._answered.update(zip(self._waiting, predictions, strict=True))
            self._waiting = {}

    def _report(self, by_dataset: Mapping[str, Sequence[Prediction]], runtime: Runtime) -> dict[str, float]:
        """Write the answers, and score all datasets together and, if there are several, each under its own name."""
        if self._config.write_predictions_to_file:
            prefix = self._config.output_file_path_prefix or self._run.folder.path / "predictions"
            self.written = [predictions_path(prefix, self._split, name) for name in by_dataset]
            for path, name in zip(self.written, by_dataset, strict=True):
                origins = frozenset(each.origin for each in by_dataset[name])
                write_predictions(path, by_dataset[name], self._metadata(self._datasets[name], origins))
        everything = [each for predictions in by_dataset.values() for each in predictions]
        self._review(everything, runtime)
        metrics = self._scores(everything)
        if len(by_dataset) > 1:
            for name, predictions in by_dataset.items():
                metrics |= {f"{key}_{name}": value for key, value in self._scores(predictions).items()}
        return metrics

    def _scores(self, predictions: Sequence[Prediction]) -> dict[str, float]:
        prefix = "test" if self._split == "test" else "val"
        answers = [each.pred for each in predictions]
        labels = [each.label for each in predictions]
        results = [metric(answers, labels) for metric in self._metrics[self._split]]
        return {f"{prefix}_{name}": value for result in results for name, value in result.items()}

    def _review(self, predictions: Sequence[Prediction], runtime: Runtime) -> None:
        """Warn of samples whose scores would mislead, once for each split and cause."""
        total = len(predictions)
        if (origins := [each.origin for each in predictions if not each.has_prompt]) and self._is_first_warning(
            "no prompt"
        ):
            runtime.warn(
                f"{len(origins):,} of {total:,} samples have one token for a prompt, as a text alone has "
                f"({first_few(origins)}). Their answers say little about the model."
            )
        if (origins := [each.origin for each in predictions if each.is_cut]) and self._is_first_warning("cut"):
            runtime.warn(
                f"{len(origins):,} of {total:,} answers had not ended at their limit, and are scored as they stood "
                f"({first_few(origins)}). model.data.{self._split}_ds.tokens_to_generate sets the limit."
            )

    def _is_first_warning(self, cause: str) -> bool:
        is_first = (self._split, cause) not in self._warned
        self._warned.add((self._split, cause))
        return is_first


def predictions_files(trainer: Any) -> list[Path]:
    """List the files of generated answers that the trainer's latest validation or test has written."""
    return [path for each in trainer.callbacks if isinstance(each, TaskMetrics) for path in each.written]
