"""Reads the fields that an objective asks for, and keeps each per-token value with its token through truncation."""

from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from isotron.data.records.labels import yes_as_one
from isotron.data.records.record import BadRecordError, ClassNumber, as_numbers
from isotron.data.text.piece import Piece

PerToken = Mapping[str, list[float]]
"""Fields that have a value for each supervised token."""


def as_objective_fields(values: Mapping[str, Any], binary: Collection[str]) -> dict[str, float | list[float]]:
    """Read each value as a number or a list of numbers. The `binary` ones must be true or false."""
    numbers = {name: as_numbers(value, f"the field {name!r}") for name, value in values.items()}
    for name, number in numbers.items():
        if isinstance(number, float) and abs(number) > 2**24:
            raise BadRecordError(f"the field {name!r} is {values[name]}, but fp32 is exact only up to 2 ** 24.")
    for name in binary:
        if numbers[name] not in (0, 1):
            raise BadRecordError(f"the field {name!r} is {values[name]}, but should be true or false.")
        if isinstance(values[name], ClassNumber):
            numbers[name] = float(yes_as_one(values[name]))
    return numbers


def with_numbered_masks(sequences: Sequence[Sequence[Piece]], per_token: PerToken, is_pair: bool) -> list[list[Piece]]:
    """Number the supervised tokens from 1 in their masks, so that `kept_values` can find them after truncation."""
    total = sum(sum(piece.mask) for pieces in sequences for piece in pieces)
    for name, values in per_token.items():
        if is_pair:
            raise BadRecordError(f"the field {name!r} is a list, but a pair's fields must be single numbers.")
        if len(values) != total:
            raise BadRecordError(
                f"the field {name!r} has {len(values)} values for {total} supervised tokens, EOS included."
            )
    numbers = count(1)
    return [
        [piece._replace(mask=[next(numbers) if flag else 0 for flag in piece.mask]) for piece in pieces]
        for pieces in sequences
    ]


def kept_values(per_token: PerToken, masks: Sequence[np.ndarray]) -> PerToken:
    """Select the values of the tokens whose numbers are still in the truncated `masks`."""
    # Nothing predicts a sequence's first token. `Formatter.sample_fields` allows for that in the first sequence.
    numbers = np.concatenate([masks[0], *(mask[1:] for mask in masks[1:])])
    return {name: [values[number - 1] for number in numbers if number] for name, values in per_token.items()}
