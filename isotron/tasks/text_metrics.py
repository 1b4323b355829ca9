"""Metrics of generated answers against their labels: the built-in ones, and functions of the user's."""

from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from statistics import fmean
from typing import Any

from isotron.errors import IsotronError
from isotron.tasks.text_overlap import exact_string_match, rouge, token_f1

_BUILT_IN = {"exact_string_match": exact_string_match, "rouge": rouge, "token_f1": token_f1}
_TAKEN_NAMES = ("loss", "token_loss", "samples", "tokens", "masked_samples", "dropped_samples")


class TextMetric:
    def __init__(self, name: str, key: str) -> None:
        """`name` is a built-in one's, or the dotted path of a function of the user's. `key` is where it was given."""
        self._name = name
        self._key = key
        self._function: Callable[..., Any] = _BUILT_IN.get(name) or _imported(name, key)

    def __call__(self, predictions: Sequence[str], labels: Sequence[str]) -> dict[str, float]:
        if self._name in _BUILT_IN:
            scores = [self._function(answer, label) for answer, label in zip(predictions, labels, strict=True)]
            return {name: fmean(each[name] for each in scores) for name in scores[0]}
        try:
            result = self._function(list(predictions), list(labels))
        except Exception as error:  # It runs on one rank, and the others must hear of it.
            raise IsotronError(f"{self._key}: {self._name} raised {type(error).__name__}: {error}") from error
        own_name = self._name.rpartition(".")[2]
        named = result if isinstance(result, Mapping) else {None: result}
        try:
            values = {own_name if part is None else f"{own_name}_{part}": float(named[part]) for part in named}
        except (TypeError, ValueError, RuntimeError):
            message = f"{self._name} gave {result!r:.80}, but should give a number or a dict of numbers."
            raise IsotronError(f"{self._key}: {message}") from None
        if taken := values.keys() & _TAKEN_NAMES:
            raise IsotronError(f"{self._key}: {self._name} would be logged in place of {min(taken)}. Rename it.")
        return values


def _imported(name: str, key: str) -> Callable[..., Any]:
    try:
        function = resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise IsotronError(f"{key}: cannot import {name}: {error}. Is its module on PYTHONPATH?") from error
    if not callable(function) or isinstance(function, type):
        raise IsotronError(f"{key}: {name} should be a function of the predictions and the labels.")
    return function
