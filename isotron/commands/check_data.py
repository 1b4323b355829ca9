"""`isotron check-data` shows what a job would supervise, and lists every bad record."""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
from rich.text import Text

from isotron.commands.console import output
from isotron.commands.label_counts import label_lines
from isotron.configs.data import SPLITS
from isotron.configs.job import Job
from isotron.configs.model import prefix_sharing
from isotron.data.batching.grouping import Grouper
from isotron.data.batching.loaders import Loader
from isotron.data.records.dataset import BadFilesError, RecordDataset
from isotron.data.records.notes import EMPTY_ANSWER, Note
from isotron.data.samples import IMAGE_TOKEN, NO_LABEL, Dataset, Mixture, Sample, main_term
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, first_few, printable
from isotron.runs.data_module import DataModule
from isotron.specs.base import ModelSpec
from isotron.specs.kinds import job_spec
from isotron.tasks.class_weights import ClassWeightedDataset

_SAMPLES_SHOWN = 3
_SAMPLES_MEASURED = 2000
_LONGEST_EXCERPT = 600
_BAR_WIDTH = 40


def main(job: Job) -> None:
    spec = job_spec(job, problems_shown=sys.maxsize)
    if job.model.data.is_built_in:
        output.print("No data file is named, so this is the built-in data.\n")
    data = DataModule(spec, job.trainer, lambda warning: None, lambda: 0)
    warn_once = cache(output.print)
    problems: list[str] = []
    for split in SPLITS:
        try:
            datasets = data.mixture(split).datasets
            for warning in data.mixture(split).warnings:
                warn_once(f"Warning: {warning}\n")
            for dataset in datasets:
                _print_report(split, dataset, spec.tokenizer)
            if split == "train" and len(datasets) > 1:
                _print_shares(data.mixture(split))
            if datasets:  # Building the loader runs the checks that a run would.
                loader = data.training if split == "train" else data.evaluation(split)
                if loader is not None:
                    _print_sharing(split, loader, job, spec)
        except IsotronError as error:
            problems.append(str(error))
            for dataset in error.good if isinstance(error, BadFilesError) else ():
                _print_report(split, dataset, spec.tokenizer)
    if not problems and not any(data.mixture(split).datasets for split in SPLITS):
        problems.append(f"There is no data. Set {job.model.data.keys_for('train')}.")
    if problems:
        raise IsotronError("\n".join(dict.fromkeys(problems)))


def _print_report(split: str, dataset: Dataset, tokenizer: Tokenizer) -> None:
    output.print(f"{split}: {dataset.name}", style="bold")
    output.print(f"  {len(dataset):,} samples")
    if isinstance(dataset, ClassWeightedDataset):
        output.print(f"  Class weights: {dataset.description}")
    if isinstance(dataset, RecordDataset):
        lengths, tokens, targets = (
            dataset.table.column(name)[dataset.rows] for name in ("length", "tokens", "targets")
        )
    else:  # A corpus is too large to read in full.
        chosen = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLES_MEASURED).astype(int)).tolist()
        samples = [dataset.sample(index, None) for index in chosen]
        lengths = tokens = np.array([sample.num_tokens for sample in samples])
        targets = np.array([sample.num_targets for sample in samples])
        output.print(f"  The figures below are for {len(samples):,} of them, evenly spaced.")
        _list("fully masked", [sample.origin for sample in samples if sample.is_masked])
    total = int(tokens.sum(dtype=np.int64))
    supervised = int(targets.sum(dtype=np.int64))
    output.print(f"  {total:,} tokens, of which {supervised:,} ({supervised / max(total, 1):.1%}) are supervised")
    if scan_report := dataset.scan_report:
        _list("truncated", scan_report.truncated)
        _list("dropped as too long", scan_report.dropped)
        for cause, origins in (scan_report.masked or {"": ()}).items():
            _list(f"fully masked{cause and f', {cause}'}", origins)
        _list_notes(scan_report.notes)
    for line in label_lines(dataset) if isinstance(dataset, RecordDataset) else ():
        output.print(Text(f"  {line}"))
    _histogram(lengths)
    output.print(f"  Supervised tokens are {'highlighted' if output.color_system else 'between [[ and ]]'}.")
    for index in range(min(_SAMPLES_SHOWN, len(dataset))):
        _show(dataset, index, tokenizer)
    output.print()


def _print_shares(mixture: Mixture) -> None:
    """Print each file's share of the training samples, and how often an epoch passes over it."""
    sizes = np.array([len(dataset) for dataset in mixture.datasets])
    weights = sizes if mixture.weights is None else np.array(mixture.weights)
    basis = "by their sizes" if mixture.weights is None else "by their weights"
    output.print(f"train: the share of each file in the {sizes.sum():,} samples of an epoch, {basis}", style="bold")
    for dataset, size, share in zip(mixture.datasets, sizes, weights / weights.sum(), strict=True):
        passes = "" if mixture.weights is None else f", each seen {share * sizes.sum() / size:.3g} times"
        output.print(f"  {share:>6.1%}  {dataset.name}: {size:,} samples{passes}")
    output.print()


def _print_sharing(split: str, loader: Loader, job: Job, spec: ModelSpec[Any]) -> None:
    """Print how many tokens shared prefixes save in the first batches."""
    config = spec.config
    if not (mode := prefix_sharing(config, spec.architecture)):
        return
    if split == "train" and config.dropout_keys:
        output.print(f"{split}: prefixes are not shared, because of {' and '.join(config.dropout_keys)}\n")
        return
    # A layout may be checked without the ranks that it needs.
    ranks = max((job.trainer.devices or 1) * (job.trainer.num_nodes or 1), config.fewest_ranks)
    grouper = Grouper(
        micro_batch_size=config.micro_batch_size or config.global_batch_size,
        micro_batch_tokens=config.micro_batch_tokens,
        packed=config.data.packed_sequence is not False,
        share_prefixes=mode,
        data_size=ranks // config.ranks_per_replica,
        count_multiple=config.pipeline_model_parallel_size if config.chunks_per_rank > 1 else 1,
    )
    count = min(len(loader), max(_SAMPLES_MEASURED // config.global_batch_size, 1))
    batches = [loader.batch(index) for index in range(count)]
    tokens = sum(batch.num_tokens for batch in batches)
    saved = sum(sum(grouper.group(batch).shared_lengths or ()) for batch in batches)
    measured = "" if count == len(loader) else f" in the first {count:,} batches"
    if config.chooses_micro_batches:  # The job chooses from its network's memory, which is not known here.
        measured += ", with the largest micro-batches"
    output.print(f"{split}: shared prefixes save {saved:,} of {tokens:,} tokens ({saved / tokens:.1%}){measured}\n")


def _list(what: str, origins: Sequence[str]) -> None:
    output.print(f"  {len(origins):,} {what}" + "".join(f"\n    {origin}" for origin in origins))


def _list_notes(origins_by_note: Mapping[Note, Sequence[str]]) -> None:
    for note, origins in ({EMPTY_ANSWER: ()} | dict(origins_by_note)).items():
        output.print(f"  {len(origins):,} {note.text}" + (f"\n    {first_few(origins)}" if origins else ""))
        if note.advice:
            output.print(f"    {note.advice}")


def _histogram(lengths: np.ndarray) -> None:
    output.print(
        f"  Length in tokens: shortest {lengths.min()}, median {int(np.median(lengths))}, longest {lengths.max()}"
    )
    counts = np.bincount(np.ceil(np.log2(lengths.clip(min=1))).astype(int))
    for power in range(int(np.argmax(counts > 0)), len(counts)):
        bar = "#" * -(-_BAR_WIDTH * int(counts[power]) // int(counts.max()))
        output.print(f"    up to {2**power:>7,}  {counts[power]:>9,}  {bar}")


def _show(dataset: Dataset, index: int, tokenizer: Tokenizer) -> None:
    sample = dataset.sample(index, None)
    label = None
    if isinstance(dataset, RecordDataset):
        row = dataset.table[dataset.rows[index]]
        sequences = list(zip(row.ids, row.supervised, strict=True))
        label = dataset.formatter.label_text(row)
    else:
        sequences = _sequences_of(sample)
    output.print(f"  {sample.origin}", style="dim")
    for ids, supervised in sequences:
        output.print(Text("    ") + _highlighted(ids, supervised, tokenizer))
    if label is not None:
        output.print(Text(f"    -> {printable(label)}"))


def _sequences_of(sample: Sample) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a sample's sequences and their masks, with each target shown in place of its input token."""
    labels = main_term(sample.labels)
    source = [] if sample.source is None else [(sample.source, np.zeros(len(sample.source), bool))]
    fallback = sample.tokens if sample.token_types is not None else np.roll(sample.tokens, -1)
    return [*source, (np.where(labels == NO_LABEL, fallback, labels), labels != NO_LABEL)]


def _highlighted(ids: np.ndarray, supervised: np.ndarray, tokenizer: Tokenizer) -> Text:
    text = Text()
    before: list[int] = []
    pairs = zip(ids.tolist(), supervised.tolist(), strict=True)
    for (is_image, is_supervised), run in groupby(pairs, lambda pair: (pair[0] == IMAGE_TOKEN, pair[1])):
        tokens = [token for token, _ in run]
        if is_image:
            text.append(f"<{len(tokens)} image positions>", "dim")
            continue
        # Decode after the preceding tokens, because a text's first token loses its leading space.
        piece = tokenizer.ids_to_text(before + tokens).removeprefix(tokenizer.ids_to_text(before))
        before = tokens
        if len(piece) > _LONGEST_EXCERPT:
            piece = f"{piece[: _LONGEST_EXCERPT // 2]} ... {piece[-_LONGEST_EXCERPT // 2 :]}"
        piece = printable(piece)
        if is_supervised:
            text.append(piece if output.color_system else f"[[{piece}]]", "reverse green")
        else:
            text.append(piece)
    return text
