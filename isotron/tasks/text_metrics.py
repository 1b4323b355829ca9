"""Metrics of generated answers: exact match, ROUGE and token F1 in any script, and the user's own functions."""

import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import pairwise
from pkgutil import resolve_name
from statistics import fmean
from typing import Any

import regex

from isotron.engine.totals import RESERVED_METRICS
from isotron.errors import IsotronError

# These scripts put no spaces between words, so each character counts as a word, together with its combining marks.
# The line break class SA has Thai, Lao, Khmer, Myanmar and their relatives.
_UNSPACED = r"[[\p{L}\p{Nl}]&&[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Yi}\p{Line_Break=SA}]]"
_LETTER = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_ROUGE_WORD = regex.compile(rf"{_UNSPACED}\p{{M}}*|{_LETTER}[{_LETTER}\p{{M}}]*", regex.V1)
_SQUAD_WORD = regex.compile(rf"{_UNSPACED}\p{{M}}*|[\S--{_UNSPACED}]+", regex.V1)
_NON_ASCII_LETTER = regex.compile(r"[\p{L}--\p{ASCII}]", regex.V1)
_ASCII_PUNCTUATION = regex.compile(f"[{regex.escape(string.punctuation)}]")
_ALL_PUNCTUATION = regex.compile(rf"[\p{{P}}{regex.escape(string.punctuation)}]")
_ARTICLE = regex.compile(r"\b(a|an|the)\b")
_SYMBOL = regex.compile(r"(?!\s)\X")


def exact_string_match(answer: str, label: str) -> dict[str, float]:
    """Score 1 if the two are the same text, however their accents are encoded."""
    return {"exact_string_match": float(unicodedata.normalize("NFC", answer) == unicodedata.normalize("NFC", label))}


def rouge(answer: str, label: str) -> dict[str, float]:
    """Compute the F-measures of ROUGE-1, ROUGE-2 and ROUGE-L. As in NeMo, ROUGE-1 is called `rouge`."""
    words, expected = _split(answer, label, _ROUGE_WORD.findall)
    if min(len(words), len(expected)) < 2:  # There is no bigram to compare.
        rouge2 = float(words == expected)
    else:
        rouge2 = _overlap(list(pairwise(words)), list(pairwise(expected)))
    rouge_l = _f_measure(_longest_common_subsequence(words, expected), len(words), len(expected))
    return {"rouge": _overlap(words, expected), "rouge2": rouge2, "rougeL": rouge_l}


def token_f1(answer: str, label: str) -> dict[str, float]:
    """Compute SQuAD's F1 of words, without case, punctuation or English articles."""
    # SQuAD removes only ASCII punctuation, and English scores should be comparable with published ones.
    punctuation = _ALL_PUNCTUATION if _NON_ASCII_LETTER.search(_folded(label)) else _ASCII_PUNCTUATION

    def words_of(text: str) -> list[str]:
        return _SQUAD_WORD.findall(_ARTICLE.sub(" ", punctuation.sub("", text)))

    return {"token_f1": _overlap(*_split(answer, label, words_of, _ROUGE_WORD.findall))}


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())


def _split(answer: str, label: str, *splitters: Callable[[str], list[str]]) -> tuple[list[str], list[str]]:
    """Split both texts with the first splitter that leaves something of the label, or else into symbols.

    A label such as "A" or "?!" would otherwise be empty, and equal to every other empty answer.
    """
    answer, label = _folded(answer), _folded(label)
    split = next((each for each in splitters if each(label)), _SYMBOL.findall)
    return split(answer), split(label)


def _overlap(found: Sequence[Hashable], expected: Sequence[Hashable]) -> float:
    return _f_measure((Counter(found) & Counter(expected)).total(), len(found), len(expected))


def _f_measure(hits: int, found: int, expected: int) -> float:
    return 2 * hits / (found + expected) if found or expected else 1.0


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    """Compute the length with the bit-parallel algorithm. The usual table takes seconds for a long answer."""
    places: dict[str, int] = {}
    for index, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << index
    # A row of the table is one integer, with a 0 bit wherever the common subsequence grows.
    row = all_ones = (1 << len(first)) - 1
    for word in second:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & all_ones
    return len(first) - row.bit_count()


_BUILT_IN = {"exact_string_match": exact_string_match, "rouge": rouge, "token_f1": token_f1}


class TextMetric:
    def __init__(self, name: str, key: str) -> None:
        """`name` is a built-in metric or the dotted path of a user's function. `key` is its config key."""
        self._name = name
        self._key = key
        self._function: Callable[..., Any] = _BUILT_IN.get(name) or _imported(name, key)

    def __call__(self, predictions: Sequence[str], labels: Sequence[str]) -> dict[str, float]:
        if self._name in _BUILT_IN:
            scores = [self._function(answer, label) for answer, label in zip(predictions, labels, strict=True)]
            return {name: fmean(each[name] for each in scores) for name in scores[0]}
        try:
            result = self._function(list(predictions), list(labels))
        except Exception as error:  # This runs on one rank, which passes an IsotronError on to the others.
            raise IsotronError(f"{self._key}: {self._name} raised {type(error).__name__}: {error}") from error
        own_name = self._name.rpartition(".")[2]
        named = result if isinstance(result, Mapping) else {None: result}
        try:
            values = {own_name if part is None else f"{own_name}_{part}": float(named[part]) for part in named}
        except (TypeError, ValueError, RuntimeError):
            message = f"{self._name} gave {result!r:.80}, but should give a number or a dict of numbers."
            raise IsotronError(f"{self._key}: {message}") from None
        if taken := values.keys() & RESERVED_METRICS:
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
