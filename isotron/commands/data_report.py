"""What `isotron check-data` prints about one file or corpus."""

import re
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from rich.text import Text

from isotron.commands.console import output
from isotron.data.record_sets import RecordSet
from isotron.data.samples import IMAGE_TOKEN, LANGUAGE_MODELLING, NO_LABEL, Sample, SampleSet
from isotron.data.tokenizer import Tokenizer

_SAMPLES_SHOWN, _SAMPLES_MEASURED, _LONGEST_EXCERPT, _BAR_WIDTH = 3, 2000, 600, 40


def print_report(split: str, sample_set: SampleSet, tokenizer: Tokenizer) -> None:
    output.print(f"{split}: {sample_set.name}", style="bold")
    output.print(f"  {len(sample_set):,} samples")
    if isinstance(sample_set, RecordSet):
        lengths, tokens, targets = (
            sample_set.store.column(name)[sample_set.rows] for name in ("length", "tokens", "targets")
        )
    else:  # A corpus is too large to go through.
        chosen = np.unique(np.linspace(0, len(sample_set) - 1, _SAMPLES_MEASURED).astype(int)).tolist()
        samples = [sample_set.sample(index, None) for index in chosen]
        lengths = tokens = np.array([sample.num_tokens for sample in samples])
        targets = np.array([sample.supervised(LANGUAGE_MODELLING) for sample in samples])
        output.print(f"  The figures below are for {len(samples):,} of them, evenly spaced.")
        _list("fully masked", [sample.origin for sample in samples if sample.is_masked])
    total, supervised = int(tokens.sum(dtype=np.int64)), int(targets.sum(dtype=np.int64))
    output.print(f"  {total:,} tokens, of which {supervised:,} ({supervised / max(total, 1):.1%}) are supervised")
    if findings := sample_set.findings:
        _list("truncated", findings.truncated)
        _list("dropped as too long", findings.dropped)
        for cause, origins in (findings.masked or {"": ()}).items():
            _list(f"fully masked{cause and f', {cause}'}", origins)
    _histogram(lengths)
    output.print(f"  Supervised tokens are {'highlighted' if output.color_system else 'between [[ and ]]'}.")
    for index in range(min(_SAMPLES_SHOWN, len(sample_set))):
        _show(sample_set, index, tokenizer)
    output.print()


def _list(what: str, origins: Sequence[str]) -> None:
    output.print(f"  {len(origins):,} {what}" + "".join(f"\n    {origin}" for origin in origins))


def _histogram(lengths: np.ndarray) -> None:
    output.print(
        f"  Length in tokens: shortest {lengths.min()}, median {int(np.median(lengths))}, longest {lengths.max()}"
    )
    counts = np.bincount(np.ceil(np.log2(lengths.clip(min=1))).astype(int))
    for power in range(int(np.argmax(counts > 0)), len(counts)):
        bar = "#" * -(-_BAR_WIDTH * int(counts[power]) // int(counts.max()))
        output.print(f"    up to {2**power:>7,}  {counts[power]:>9,}  {bar}")


def _show(sample_set: SampleSet, index: int, tokenizer: Tokenizer) -> None:
    sample = sample_set.sample(index, None)
    if isinstance(sample_set, RecordSet):
        row = sample_set.store[sample_set.rows[index]]
        sequences = list(zip(row.ids, row.supervised, strict=True))
    else:
        sequences = _sequences_of(sample)
    output.print(f"  {sample.origin}", style="dim")
    for ids, supervised in sequences:
        output.print(Text("    ") + _highlighted(ids, supervised, tokenizer))


def _sequences_of(sample: Sample) -> list[tuple[np.ndarray, np.ndarray]]:
    """What is to be predicted stands in the place of the input."""
    labels = sample.labels[LANGUAGE_MODELLING]
    source = [] if sample.source is None else [(sample.source, np.zeros(len(sample.source), bool))]
    fallback = sample.tokens if sample.token_types is not None else np.roll(sample.tokens, -1)
    return [*source, (np.where(labels == NO_LABEL, fallback, labels), labels != NO_LABEL)]


def _highlighted(ids: np.ndarray, supervised: np.ndarray, tokenizer: Tokenizer) -> Text:
    text, before = Text(), list[int]()
    pairs = zip(ids.tolist(), supervised.tolist(), strict=True)
    for (is_picture, is_supervised), run in groupby(pairs, lambda pair: (pair[0] == IMAGE_TOKEN, pair[1])):
        tokens = [token for token, _ in run]
        if is_picture:
            text.append(f"<{len(tokens)} image positions>", "dim")
            continue
        # After what came before, because a text's first token loses its leading space.
        piece = tokenizer.ids_to_text(before + tokens).removeprefix(tokenizer.ids_to_text(before))
        before = tokens
        if len(piece) > _LONGEST_EXCERPT:
            piece = f"{piece[: _LONGEST_EXCERPT // 2]} ... {piece[-_LONGEST_EXCERPT // 2 :]}"
        piece = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda control: repr(control[0])[1:-1], piece)
        text.append(
            f"[[{piece}]]" if is_supervised and not output.color_system else piece, "reverse green" * is_supervised
        )
    return text
