"""Metrics of generated answers against their labels. ROUGE and F1 are torchmetrics'."""

import re
from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from isotron.errors import IsotronError

_TAKEN_NAMES = ("loss", "token_loss", "samples", "tokens", "masked_samples", "dropped_samples")


class TextMetric:
    def __init__(self, name: str, key: str) -> None:
        """`name` is a built-in one's, or the dotted path of a function of the user's. `key` is where it was given."""
        self._name = name
        self._key = key
        self._function = _BUILT_IN.get(name) or _imported(name, key)

    def __call__(self, predictions: Sequence[str], labels: Sequence[str]) -> dict[str, float]:
        if self._name in _BUILT_IN:
            return self._function(list(predictions), list(labels))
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


def is_lost_on_rouge(label: str) -> bool:
    """ROUGE reads only a to z and digits. This says whether it would miss most of a text's letters."""
    letters = re.findall(r"[^\W\d_]", label)
    return 2 * sum(letter.isascii() for letter in letters) < len(letters)


def _imported(name: str, key: str) -> Callable[..., Any]:
    try:
        function = resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise IsotronError(f"{key}: cannot import {name}: {error}. Is its module on PYTHONPATH?") from error
    if not callable(function) or isinstance(function, type):
        raise IsotronError(f"{key}: {name} should be a function of the predictions and the labels.")
    return function


def _exact_string_match(predictions: list[str], labels: list[str]) -> dict[str, float]:
    matches = sum(prediction == label for prediction, label in zip(predictions, labels, strict=True))
    return {"exact_string_match": matches / len(labels)}


def _rouge(predictions: list[str], labels: list[str]) -> dict[str, float]:
    """As in NeMo, ROUGE-1 goes by the plain name. ROUGE-Lsum is left out, because it downloads a model."""
    from torchmetrics.functional.text import rouge_score

    names = {"rouge1": "rouge", "rouge2": "rouge2", "rougeL": "rougeL"}
    scores = rouge_score(predictions, labels, rouge_keys=tuple(names))
    return {ours: scores[f"{theirs}_fmeasure"].item() for theirs, ours in names.items()}


def _token_f1(predictions: list[str], labels: list[str]) -> dict[str, float]:
    from torchmetrics.functional.text import squad

    answers = [{"id": str(i), "prediction_text": text} for i, text in enumerate(predictions)]
    targets: list[Any] = [{"id": str(i), "answers": {"text": [text]}} for i, text in enumerate(labels)]
    return {"token_f1": squad(answers, targets)["f1"].item() / 100}


_BUILT_IN: dict[str, Callable[..., Any]] = {
    "exact_string_match": _exact_string_match,
    "rouge": _rouge,
    "token_f1": _token_f1,
}
