"""Splits a text into words, and turns spans of its characters into an IOB2 tag for each word."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from tokenizers import PreTokenizedString, Regex
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer, Split

from isotron.data.records.labels import Label
from isotron.data.records.notes import Note
from isotron.data.records.record import BadRecordError, Cell, Record

OUTSIDE = "O"

_UNSPACED_WORDS = Split(
    Regex(r"[\p{Katakana}ーｰﾞﾟ]+\p{M}*|[\p{Hiragana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*"), "isolated"
)
"""Splits the scripts that have no spaces. A run of katakana is nearly always one word."""

_INSIDE_A_WORD = Note(
    "with a span that starts or ends inside a word",
    advice="The whole word is tagged. A span's end is the offset after its last character.",
)
_OVERLAP = Note("with spans that overlap or share a word", advice="A word has one tag, so the longer span is kept.")
_WIDE_EMOJI = Note("with offsets that fit only if an emoji counts as two characters, as in JavaScript")
_WIDE_LINE_BREAKS = Note("with offsets that fit only if a line break counts as two characters, as on Windows")


class Word(NamedTuple):
    text: str
    start: int
    end: int


class Span(NamedTuple):
    start: int
    end: int
    label: str
    text: str | None = None
    """The characters that the tool says the span covers."""


def split_words(text: str) -> list[Word]:
    """Split a text at spaces and punctuation, and into characters in scripts without spaces. `tag` does the same."""
    split = PreTokenizedString(text)
    split.normalize(BertNormalizer(clean_text=False, strip_accents=False, lowercase=False).normalize)
    BertPreTokenizer().pre_tokenize(split)
    _UNSPACED_WORDS.pre_tokenize(split)
    return [Word(word, start, end) for word, (start, end), _ in split.get_splits()]


def word_ranges(text: str, words: Sequence[Word], spans: list[Span], record: Record, tokens: list[Any]) -> list[Span]:
    """Convert spans of characters to spans of words. The record's own `tokens` serve only to explain a mistake."""
    starts, ends = [word.start for word in words], [word.end for word in words]

    def covered(span: Span) -> Span:
        return span._replace(start=bisect_right(ends, span.start), end=bisect_left(starts, span.end))

    def problem(span: Span) -> str | None:
        if not 0 <= span.start < span.end <= len(text):
            return f"does not lie in its text of {len(text):,} characters"
        if (own := covered(span)).start >= own.end:
            return "has only spaces"
        if span.text is not None and _squeezed(span.text) != _squeezed(text[span.start : span.end]):
            return f"should be {span.text[:60]!r}, but the text has {text[span.start : span.end][:60]!r} there"
        return None

    def fits(span: Span) -> bool:
        own = covered(span)
        return not problem(span) and span.start <= starts[own.start] and ends[own.end - 1] <= span.end

    widths: dict[Note, Callable[[str], int]] = {_WIDE_EMOJI: lambda character: 1 + (character > "\uffff")}
    if any(isinstance(value, Cell) for value in record.fields.values()):  # Reading a table turns its CRLF into LF.
        widths[_WIDE_LINE_BREAKS] = lambda character: 1 + (character == "\n")
    for note, width in widths.items():
        if all(map(fits, spans)):
            break
        others = _recounted(text, spans, width)
        if all(map(fits, others)) or (any(map(problem, spans)) and not any(map(problem, others))):
            record.notes.add(note)
            spans = others
    for span in spans:
        if reason := problem(span):
            raise BadRecordError(f"its {span.label[:60]} span from {span.start} to {span.end} {reason}.")
    if not all(map(fits, spans)):
        if tokens and isinstance(tokens[0], str) and all(span.end <= len(tokens) for span in spans):
            raise BadRecordError(
                "its spans seem to count tokens. Count characters, or write token_start and token_end."
            )
        record.notes.add(_INSIDE_A_WORD)
    return list(map(covered, spans))


def _squeezed(text: str) -> str:
    return "".join(text.replace("\\n", "").split())  # Label Studio escapes the line breaks in a span's text.


def _recounted(text: str, spans: list[Span], width: Callable[[str], int]) -> list[Span]:
    """Convert offsets that count `width(character)` for each character to ones that count 1."""
    units = list(accumulate(map(width, text), initial=0))
    return [
        span._replace(start=bisect_left(units, span.start), end=bisect_left(units, span.end))
        if span.start >= 0
        else span
        for span in spans
    ]


def iob2(num_words: int, spans: Iterable[Span], record: Record) -> Label:
    """Tag each word from spans of words. Of spans that overlap, the longer one is kept."""
    tags: list[str | None] = [OUTSIDE] * num_words
    distinct = dict.fromkeys(span[:3] for span in spans)
    for start, end, label in sorted(distinct, key=lambda span: (span[0] - span[1], span[0])):
        if tags[start] != OUTSIDE or tags[end - 1] != OUTSIDE:  # A longer span cannot lie between the two ends.
            record.notes.add(_OVERLAP)
        elif label != OUTSIDE:
            first = label if label.startswith(("B-", "I-")) else f"B-{label}"  # Some tools label spans with tags.
            tags[start:end] = [first, *[f"I-{first[2:]}"] * (end - start - 1)]
    return tags
