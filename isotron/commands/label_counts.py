"""Describes the labels of a file for `isotron check-data`: its classes, tags, entities or numbers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from isotron.data.records.dataset import RecordDataset
from isotron.errors import printable
from isotron.tasks.classify import ONE_LABEL, REGRESSION, ClassFormatter, problem_type_of
from isotron.tasks.label_metrics import as_bio, entity_tags
from isotron.tasks.preference import JudgedFormatter
from isotron.tasks.tag import TagFormatter

_LABELS_SHOWN = 50
_LONGEST_NAME = 40


def label_lines(dataset: RecordDataset) -> Iterator[str]:
    """Describe the labels of the samples that carry a loss. A file without labels gives no lines."""
    formatter = dataset.formatter
    indices = np.flatnonzero(dataset.table.column("targets")[dataset.rows]).tolist()
    rows = (dataset.table.fields(dataset.rows[index]) for index in indices)
    if not indices:
        return
    if isinstance(formatter, TagFormatter):
        yield from _tags(formatter.head.labels, (row["tags"] for row in rows))
    elif isinstance(formatter, ClassFormatter):
        labels = formatter.head.labels
        values = (row["label"] for row in rows)
        if (problem_type := problem_type_of(formatter.head)) == ONE_LABEL:
            counts = Counter(values)
            yield from _counts("Labels", {name: counts[output] for output, name in enumerate(labels)}, len(indices))
        else:
            yield from (_numbers if problem_type == REGRESSION else _many_labels)(labels, values)
    elif isinstance(formatter, JudgedFormatter) and "label" in formatter.context.fields:
        good = sum(bool(dataset.fields(index)["label"]) for index in indices)
        yield from _counts("Labels", {"desirable": good, "undesirable": len(indices) - good}, len(indices))


def _counts(heading: str, counts: Mapping[str, int], total: int) -> Iterator[str]:
    """List counts from the highest, each with its share of `total`. A long list keeps both of its ends."""
    yield f"{heading}:"
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    half = _LABELS_SHOWN // 2
    shown = ranked if len(ranked) <= _LABELS_SHOWN else [*ranked[:half], *ranked[-half:]]
    names = _aligned([name for name, _ in shown])
    for place, (name, (_, count)) in enumerate(zip(names, shown, strict=True)):
        if place == half and len(shown) < len(ranked):
            yield f"  ... and {len(ranked) - len(shown):,} more"
        yield f"  {name}  {count:>9,}  {count / max(total, 1):>6.1%}"


def _aligned(labels: Sequence[str]) -> list[str]:
    names = [printable(label)[:_LONGEST_NAME] for label in labels]
    return [name.ljust(max(map(len, names))) for name in names]


def _many_labels(labels: Sequence[str], vectors: Iterable[Any]) -> Iterator[str]:
    counts = np.zeros(len(labels), np.int64)
    total = with_none = 0
    for vector in vectors:
        applies = np.array(vector, float) > 0.5  # A gap becomes NaN.
        counts += applies
        total += 1
        with_none += not applies.any()
    yield from _counts("Samples with each label", dict(zip(labels, counts.tolist(), strict=True)), total)
    yield f"  {with_none:,} with none of them"


def _numbers(labels: Sequence[str], vectors: Iterable[Any]) -> Iterator[str]:
    yield "Labels:"
    columns = np.array([vector[:_LABELS_SHOWN] for vector in vectors], float).T
    for name, column in zip(_aligned(labels[:_LABELS_SHOWN]), columns, strict=True):
        if not len(known := column[~np.isnan(column)]):
            yield f"  {name}  no values"
            continue
        yield (
            f"  {name}  {len(known):,} values: lowest {known.min():g}, median {np.median(known):g}, "
            f"highest {known.max():g}, mean {known.mean():.4g}, standard deviation {known.std():.4g}"
        )
    if len(labels) > _LABELS_SHOWN:
        yield f"  ... and {len(labels) - _LABELS_SHOWN:,} more"


def _tags(labels: Sequence[str], sentences: Iterable[Sequence[int]]) -> Iterator[str]:
    scheme = entity_tags(labels)
    words: Counter[int] = Counter()
    entities: Counter[str] = Counter()
    for outputs in sentences:
        words.update(outputs)
        if scheme:
            entities.update(tag[2:] for tag in as_bio([scheme[each] for each in outputs]) if tag.startswith("B-"))
    yield from _counts(
        "Words with each tag", {name: words[output] for output, name in enumerate(labels)}, words.total()
    )
    if entities:
        yield from _counts("Entities", entities, entities.total())
