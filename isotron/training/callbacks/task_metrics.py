"""Generates an answer for each scored sample, reports metrics of the answers, and writes them to a file."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from isotron.configs.generation import GenerationConfig
from isotron.configs.predictions import prediction_configs
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.dataset import RecordDataset, metadata_by_origin
from isotron.data.records.record import BadRecordError
from isotron.data.samples import IMAGE_TOKEN, NO_LABEL, Dataset, Sample, main_term
from isotron.data.text.piece import Piece
from isotron.data.text.tokenizer import Tokenizer, stop_ids
from isotron.errors import first_few
from isotron.generation.sampling import Generation, Prompt
from isotron.parallel.groups import on_first_rank
from isotron.tasks.text_metrics import TextMetric
from isotron.training.run import Run
from isotron.training.runtime import Runtime, runtime_of
from isotron.training.sample_rows import gather_rows, origin_fields, samples_to_answer, text_of, write_rows
from isotron.training.story.scored_set import Answer

_PROMPTS_PER_TRAINING_SAMPLE = 4
"""Decoding caches keys and values but no activations, so it has room for more rows than a micro-batch."""
_PROMPTS_AT_ONCE = 16
"""The decoding batch size of a job that sizes its micro-batches by tokens."""
_Place = tuple[str, int, int]
"""A sample's dataset, its batch, and its index in the batch."""
_DECODING_BATCHES_HELD = 4
"""Prompts wait until they fill this many batches, so that each batch can be made of similar lengths."""


@dataclass(frozen=True)
class Prediction:
    origin: str
    input: str
    pred: str
    label: str
    has_prompt: bool
    """False for a text that is supervised throughout, whose prompt is only its first token."""
    is_cut: bool
    """True if a length limit ended the answer before the model did."""


class ReferenceAnswers:
    """Recovers the full label of a sample whose tokens hold only a part of it."""

    def __init__(self, dataset: Dataset, tokenizer: Tokenizer) -> None:
        self.dataset = dataset
        self._tokenizer = tokenizer

    def whole(self, sample: Sample, decoded: str) -> str:
        """Return the record's own text for a label that was truncated or has unknown tokens, and else `decoded`."""
        backend = self._tokenizer.backend
        # Many byte-level tokenizers, which can spell anything, name their EOS as the unknown token.
        unknown = backend.unk_token if backend.unk_token_id != self._tokenizer.eos_id else None
        is_misspelt = unknown is not None and unknown in decoded
        if not is_misspelt and sample.origin not in self._truncated:
            return decoded
        # A chat may have been cut in one of its earlier answers.
        known = _normalized(max(decoded.split(unknown), key=len) if is_misspelt else decoded).strip("\ufffd")
        answers = self._answers.get(sample.origin, [])
        return next((text for text in reversed(answers) if known in _normalized(text)), decoded)

    @cached_property
    def _truncated(self) -> frozenset[str]:
        report = self.dataset.scan_report if isinstance(self.dataset, RecordDataset) else None
        return frozenset(report.truncated if report else ())

    @cached_property
    def _answers(self) -> dict[str, list[str]]:
        """Map each record's origin to its answers. The cache keeps only tokens, so this reads the file once more."""
        dataset = self.dataset
        if not isinstance(dataset, RecordDataset) or (source := dataset.table.source) is None:
            return {}
        formatter = dataset.formatter
        reading = formatter.context.reading
        answers = {}
        for record in source.records(BadRecords(), formatter.read_options):
            with suppress(BadRecordError):  # The file has changed since the run began.
                sequences = formatter.sequences(record.without(reading.ignored_fields or ()))
                # A chat may have several sequences. A pair's rejected side is left out.
                if formatter.shares_prompt:
                    sequences = sequences[: [pieces[0].is_branch for pieces in sequences].index(False) + 1]
                answers[record.origin] = [text for pieces in sequences for text in _answers_in(pieces)]
        return answers


def prompts_at_once(runtime: Runtime) -> int:
    size = runtime.config.micro_batch_size
    return _PROMPTS_PER_TRAINING_SAMPLE * size if size else _PROMPTS_AT_ONCE


def predict(
    runtime: Runtime,
    samples: Sequence[Sample],
    references: ReferenceAnswers,
    max_new_tokens: Callable[[int], int],
    gives_up: Callable[[], bool],
) -> list[Prediction]:
    """Answer each sample's prompt greedily. `max_new_tokens` gives the limit for a label of so many tokens.

    The ranks that together hold one copy of the weights call it with the same samples. Once `gives_up` returns true
    on any of them, the answers are left unfinished.
    """
    tokenizer = runtime.spec.tokenizer
    end_markers = _end_markers(references.dataset)
    endings = [*end_markers, *(tokenizer.ids_to_text([each]) for each in stop_ids(tokenizer))]
    prompts = []
    labels = []
    for sample in samples:
        prompt, answer = _split_at_last_answer(sample)
        decoded = _without_endings(text_of(answer, tokenizer, after=prompt.tokens), endings)
        label = _without_endings(references.whole(sample, decoded), endings)
        length = len(answer) if label == decoded else len(tokenizer.text_to_ids(label))
        text = text_of(prompt.tokens if prompt.source is None else prompt.source, tokenizer)
        prompts.append(Prompt(prompt, text, end_markers, max_new_tokens(length)))
        labels.append(label)
    config = GenerationConfig(batch_size=prompts_at_once(runtime))
    results = Generation(runtime.engine, tokenizer, config, gives_up).run(prompts)
    answers = zip(prompts, results["completions"], labels, results["finish_reasons"], strict=True)
    return [
        Prediction(prompt.sample.origin, prompt.text, answer.strip(), label, _has_prompt(prompt.sample), why != "stop")
        for prompt, answer, label, why in answers
    ]


def _has_prompt(prompt: Sample) -> bool:
    return prompt.source is not None or len(prompt.tokens) > 1


def _split_at_last_answer(sample: Sample) -> tuple[Sample, np.ndarray]:
    """Split a sample into a prompt and its last run of supervised tokens. In a pair, use the chosen side."""
    sample = sample.last_sequence()
    labels = main_term(sample.labels)
    stop = np.flatnonzero(labels != NO_LABEL)[-1] + 1
    start = np.flatnonzero(labels[:stop] == NO_LABEL).max(initial=-1) + 1
    tokens = sample.tokens[: start + 1]
    is_image = sample.tokens == IMAGE_TOKEN
    num_images = len(sample.images) * int(is_image[: start + 1].sum()) // max(int(is_image.sum()), 1)
    prompt = replace(sample, tokens=tokens, images=sample.images[:num_images], positions=None, segments=None)
    return replace(prompt, labels={}, fields={}), labels[start:stop]


def _end_markers(dataset: Dataset) -> tuple[str, ...]:
    """Return the markers that end an answer in the dataset's chat template, which need not use EOS."""
    if isinstance(dataset, RecordDataset) and hasattr(dataset.formatter, "chat"):
        with suppress(BadRecordError):  # The tokenizer has no chat template.
            return dataset.formatter.chat.end_markers()
    return ()


def _without_endings(text: str, endings: Sequence[str]) -> str:
    text = text.strip()
    for ending in endings:
        text = text.removesuffix(ending.strip()).rstrip()
    return text


def _answers_in(pieces: Sequence[Piece]) -> Iterator[str]:
    for piece in pieces:
        if piece.spans:
            yield from (piece.text[start:stop] for start, stop in piece.spans)
        elif piece.supervised and piece.text:
            yield piece.text


def _normalized(text: str) -> str:
    """Remove case and white space, which a tokenizer may change."""
    return "".join(text.casefold().split())


def predictions_path(prefix: str | Path, split: str, dataset_name: str) -> Path:
    name = re.sub(r"[\s/:]", "_", dataset_name)
    return Path(f"{prefix}_{split}_{name}_inputs_preds_labels.jsonl").expanduser()


def write_predictions(path: Path, predictions: Sequence[Prediction], metadata: Mapping[str, Mapping[str, Any]]) -> None:
    """Write the answers under NeMo's keys. A row also has the fields of its record that the sample did not use."""
    rows = []
    for each in predictions:
        row = {"input": each.input, "pred": each.pred, "label": each.label, **origin_fields(each.origin)}
        rows.append(row | {key: value for key, value in metadata.get(each.origin, {}).items() if key not in row})
    write_rows(path, rows)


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
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: GlobalBatch, batch_idx: int, *_: Any, **__: Any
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
        self._run.scored.add_answers({each.origin: Answer(each.label, each.pred) for each in everything})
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
        total, split = len(predictions), self._split
        without_prompt = [each.origin for each in predictions if not each.has_prompt]
        if without_prompt and (split, "no prompt") not in self._warned:
            self._warned.add((split, "no prompt"))
            runtime.warn(
                f"{len(without_prompt):,} of {total:,} samples have one token for a prompt, as a text alone has "
                f"({first_few(without_prompt)}). Their answers say little about the model."
            )
        truncated = [each.origin for each in predictions if each.is_cut]
        if truncated and (split, "cut") not in self._warned:
            self._warned.add((split, "cut"))
            runtime.warn(
                f"{len(truncated):,} of {total:,} answers had not ended at their limit, and are scored as they stood "
                f"({first_few(truncated)}). model.data.{split}_ds.tokens_to_generate sets the limit."
            )


def predictions_files(trainer: Any) -> list[Path]:
    """List the files of generated answers that the trainer's latest validation or test has written."""
    return [path for each in trainer.callbacks if isinstance(each, TaskMetrics) for path in each.written]
