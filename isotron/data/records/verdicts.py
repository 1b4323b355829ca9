"""Reads labels that say yes or no, such as whether a document is right or an answer is desirable."""

import re

from isotron.data.records.record import BadRecordError, ClassNumber, as_numbers, plain_name

_YES = {
    *("yes", "positive", "pos", "good", "right", "correct", "desirable", "chosen"),
    *("relevant", "related", "match", "duplicate", "similar", "equivalent", "paraphrase", "entailment"),
}
_NO = {"no", "negative", "neg", "bad", "wrong", "rejected", "different", "neutral", "contradiction"}
_NEGATION = re.compile(r"^(not|non|no|un|in|ir|dis|mis)_?")


def as_score(label: object) -> float | None:
    """Return a label's number, 1 for a word that means yes, and 0 for one that means no. Anything else gives None."""
    try:
        number = as_numbers(label, "")
    except BadRecordError:
        word = plain_name(str(label))
        if word in _YES:
            return 1.0
        return 0.0 if word in _NO or _NEGATION.sub("", word) in _YES else None
    return None if isinstance(number, list) else number


def yes_as_one(label: ClassNumber) -> int:
    """Return a class's number, but turned round where the names of two classes put yes before no, as QNLI's do."""
    if len(label.names) != 2 or label not in (0, 1):
        return int(label)
    first, second = map(as_score, label.names)
    is_reversed = (first, second) in ((1, 0), (1, None), (None, 0))
    return 1 - label if is_reversed else int(label)
