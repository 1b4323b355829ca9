"""The metrics of classifiers and taggers. None builds a confusion matrix, which may not fit in memory."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_PREFIXED = re.compile(r"(?P<role>[BIESLUMW])[-_](?P<kind>.+)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<kind>.+)[-_](?P<role>[BIESLUMW])")
_BARE = re.compile(r"(?P<role>[BIESLUMW])(?P<kind>)", re.IGNORECASE)
_STARTING = "BSUW"
_ENDING = "ELSUW"


def one_label_scores(predicted: Tensor, wanted: Tensor, num_labels: int) -> dict[str, float]:
    hits = wanted[predicted == wanted].bincount(minlength=num_labels)
    occurrences = torch.cat([predicted, wanted]).bincount(minlength=num_labels)
    return {"accuracy": int(hits.sum()) / len(wanted), "f1": _mean_f1(hits.numpy(), occurrences.numpy())}


def label_bits(outputs: Tensor) -> np.ndarray:
    """Pack `[1, 2, labels]`, a row's logits and its labels, into bits for the predicted and the true labels."""
    logits, wanted = outputs[0].numpy()
    return np.packbits([(logits > 0) & ~np.isnan(wanted), wanted > 0.5], axis=1)


def many_label_scores(rows: Sequence[np.ndarray], num_labels: int) -> dict[str, float]:
    """Compute multi-label metrics from the results of `label_bits`."""
    hits, occurrences = np.zeros((2, num_labels), np.int64)
    exact = 0
    for row in rows:
        chosen, right = np.unpackbits(row, axis=1, count=num_labels)
        hits += chosen & right
        occurrences += chosen + right
        exact += np.array_equal(*row)
    micro = 2 * int(hits.sum()) / max(int(occurrences.sum()), 1)
    return {"accuracy": exact / len(rows), "f1": _mean_f1(hits, occurrences), "f1_micro": micro}


def _mean_f1(hits: np.ndarray, occurrences: np.ndarray) -> float:
    """Average over the labels that occur. `occurrences` counts each label's predictions and its true rows together."""
    occurs = occurrences > 0
    return float((2 * hits[occurs] / occurrences[occurs]).mean()) if occurs.any() else 0.0


def regression_scores(predicted: Tensor, wanted: Tensor) -> dict[str, float]:
    """Correlate each output with its labels, over the rows that have one, and average over the outputs."""
    pearson = spearman = 0.0
    for pair in zip(predicted.T, wanted.T, strict=True):
        sides = [side[~pair[1].isnan()].double() for side in pair]
        if all(len(side.unique()) > 1 for side in sides):  # Where a side is constant, both count as 0.
            pearson += _correlation(sides)
            spearman += _correlation(list(map(_ranks, sides)))
    return {"pearson": pearson / wanted.shape[1], "spearman": spearman / wanted.shape[1]}


def _correlation(sides: list[Tensor]) -> float:
    return float(torch.stack(sides).corrcoef()[0, 1])


def _ranks(values: Tensor) -> Tensor:
    """Rank the values. Ties get the mean of their ranks."""
    _, inverse, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts.double() - 1) / 2)[inverse]


class EntityTag(NamedTuple):
    kind: str | None
    """The type of the entity, or None outside any."""
    starts: bool = False
    ends: bool = False

    @property
    def type_name(self) -> str:
        return "O" if self.kind is None else self.kind or "ENTITY"


Sentences = Sequence[Sequence[EntityTag]]


def entity_tags(labels: Sequence[str]) -> list[EntityTag] | None:
    """Parse a tagger's labels in any tagging scheme, or return None if they mark no entities."""
    inside = [label for label in labels if label.upper() != "O"]
    has_bare_scheme = bool({"B", "I"} & {label.upper() for label in inside}) and all(map(_BARE.fullmatch, inside))
    patterns = [_BARE] if has_bare_scheme else [_PREFIXED, _SUFFIXED]
    pattern = max(patterns, key=lambda each: sum(bool(each.fullmatch(label)) for label in inside))
    matches = {label: match for label in inside if (match := pattern.fullmatch(label))}
    # In the IO scheme a tag may be just the type. Tag sets of single letters have an O that is a part of speech.
    are_types = len(inside) < len(labels) and all(len(label) > 1 for label in inside)
    if not inside or not (2 * len(matches) >= len(inside) or are_types):
        return None
    tags = {label: EntityTag(label) for label in inside}
    for label, match in matches.items():
        role = match["role"].upper()
        tags[label] = EntityTag(match["kind"], role in _STARTING, role in _ENDING)
    return [tags.get(label, EntityTag(None)) for label in labels]


def entity_scores(predicted: Sentences, wanted: Sentences) -> dict[str, float]:
    """Score sentences as CoNLL does: an entity is right only with its exact span and type."""
    entities = _scored_entities(predicted, wanted)
    return {"f1": entities.f1, "precision": entities.precision, "recall": entities.recall}


def entity_counts(predicted: Sentences, wanted: Sentences) -> dict[str, tuple[int, int, int]]:
    """Count the true positives, the false negatives and the false positives of each type of entity."""
    by_type = _scored_entities(predicted, wanted).type_scores
    return {name: (each.true_pos, each.false_neg, each.false_pos) for name, each in by_type.items()}


def _scored_entities(predicted: Sentences, wanted: Sentences) -> Any:
    from seqscore.scoring import score_label_sequences

    sides = [[list(as_bio(sentence)) for sentence in side] for side in (predicted, wanted)]
    return score_label_sequences(sides[0], sides[1], "BIO", repair=None)[0]


def as_bio(sentence: Sequence[EntityTag]) -> Iterator[str]:
    """Rewrite tags of any scheme as valid BIO. As in CoNLL's script, an entity also starts where the type changes."""
    before = EntityTag(None)
    for tag in sentence:
        is_first = tag.starts or before.ends or before.kind != tag.kind
        yield "O" if tag.kind is None else f"{'B' if is_first else 'I'}-{tag.type_name}"
        before = tag
