"""Carries the weights of a record and of its turns through the token cache to its sample, and reports their range.

A row stores only weights that are not 1, so data without weights has the same fingerprint whatever its fields.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

import numpy as np

from isotron.data.records import notes
from isotron.data.records.loss_marks import WEIGHT_FIELDS, read_weight
from isotron.data.records.notes import Note
from isotron.data.records.record import BadRecordError, Record
from isotron.data.samples import Sample
from isotron.data.text.piece import Piece

_WEIGHT = "weight"
TURN_WEIGHTS = "turn_weights"
"""The keys among a row's kept fields. They are part of a run's identity, so they must not change."""
WEIGHT_COLUMNS = ("weight", "lowest_turn_weight", "highest_turn_weight")

_COLUMNS_BY_NOTE = {notes.weighted(name): WEIGHT_COLUMNS[:1] for name in WEIGHT_FIELDS} | {
    notes.WEIGHTED_TURNS: WEIGHT_COLUMNS[1:]
}


def record_weight(record: Record) -> dict[str, float]:
    """Return the field that keeps a record's weight, or no field if it has none."""
    if (found := read_weight(record)) is None:
        return {}
    name, weight = found
    record.notes.add(notes.weighted(name))
    return {_WEIGHT: weight}


def turn_weights(
    sequences: Sequence[Sequence[Piece]], masks: Sequence[np.ndarray], may_differ: bool
) -> list[tuple[float, int]]:
    """Encode the weights of the predicted tokens as runs, each a weight and a length. Return none if all are 1.

    `sequences` are tokenized, and `masks` are their loss masks after truncation.
    """
    if not any(piece.token_weights for pieces in sequences for piece in pieces):
        return []
    predicted: list[float] = []
    for pieces, mask in zip(sequences, masks, strict=True):
        weights = np.fromiter(chain.from_iterable(each.token_weights or [1] * len(each.ids) for each in pieces), float)
        predicted += weights[1 : len(mask)][mask[1:] > 0].tolist()  # Nothing predicts a sequence's first token.
    runs = [(weight, len(list(run))) for weight, run in groupby(predicted)]
    if len(runs) > 1 and not may_differ:
        raise BadRecordError("its answers have different weights, but are scored together. Give the record a weight.")
    return runs if any(weight != 1 for weight, _ in runs) else []


def with_weights(sample: Sample, fields: Mapping[str, Any]) -> Sample:
    """Give a sample the weights among its row's kept fields."""
    if _WEIGHT in fields:
        sample = replace(sample, weight=fields[_WEIGHT])
    if TURN_WEIGHTS in fields and not sample.is_masked:
        weights, lengths = zip(*fields[TURN_WEIGHTS], strict=True)
        # A single weight covers the sample even if that reads other positions, as a reward model's does.
        sample = replace(sample, target_weights=np.repeat(weights, lengths if len(weights) > 1 else sample.num_targets))
    return sample


def weight_columns(fields: Mapping[str, Any]) -> dict[str, float]:
    """Summarize a row's weights for the cache, so that start-up need not read its fields."""
    of_turns = [weight for weight, _ in fields.get(TURN_WEIGHTS, ())] or [1.0]
    return dict(zip(WEIGHT_COLUMNS, (fields.get(_WEIGHT, 1.0), min(of_turns), max(of_turns)), strict=True))


def is_about_weights(note: Note) -> bool:
    return any(note.advice == each.advice for each in _COLUMNS_BY_NOTE)


def with_range(note: Note, column: Callable[[str], np.ndarray], rows: np.ndarray) -> Note:
    """Add the range of the weights in `rows` to a note about weights. Any other note is returned as it is."""
    if note not in _COLUMNS_BY_NOTE:
        return note
    weights = np.concatenate([column(name)[rows] for name in _COLUMNS_BY_NOTE[note]])
    lowest, highest = weights.min(), weights.max()
    span = f"of {lowest:g}" if lowest == highest else f"from {lowest:g} to {highest:g}"
    return note._replace(text=note.text.replace("weights", f"weights {span}", 1))
