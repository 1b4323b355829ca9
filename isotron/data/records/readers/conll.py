"""Reads sentences from CoNLL's columns, which have a line for each word and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, TextIO

from isotron.data.records.bad_records import BadRecords
from isotron.data.records.limits import MAX_WORDS, too_many
from isotron.data.records.notes import Note
from isotron.data.records.readers.headers import COLUMN_NAMES, unused_name
from isotron.data.records.readers.text import NOT_UNICODE, is_undecoded, lines_of
from isotron.data.records.reading import Need
from isotron.data.records.record import Record, plain_name
from isotron.errors import IsotronError

WORD_COLUMNS = ("token", "word", "form", "tokens", "words")
_PARTS_OF_SPEECH = ("upos", "pos")
TAG_COLUMNS = (
    "ner",
    "ner_tag",
    "ner_tags",
    "tag",
    "tags",
    "label",
    "labels",
    "iob",
    "bio",
    "entity",
    *_PARTS_OF_SPEECH,
)
"""The usual names for a column of tags. If a file has several, the first of these wins."""
DOCUMENT_START = "-DOCSTART-"

_CONLL_2003 = ("word", "pos", "chunk", "ner")
_CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_DECLARED_COLUMNS = "# global.columns = "
_SPACES = re.compile(r"[ \t]+")
_COMMENT = re.compile(r"#\s*[\w.]+ = |# (newdoc|newpar|id)\b")
_INDEX = re.compile(r"[0-9]+([-.][0-9]+)?")
_ENTITY_TAG = re.compile(r"[OBI]|[BIESLUM][-_]\S+")
_NOT_A_WORD = re.compile(r"""^"?(array\()?[\[(]\s*(['"\[{\]]|np\.)|\S \S+ \S""")
_LONG_SENTENCE = 1000
_NO_BLANK_LINES = Note(
    f"with more than {_LONG_SENTENCE:,} words",
    advice="Put a blank line after each sentence, or name a column sentence_id.",
)


@dataclass(frozen=True)
class Layout:
    """How the lines of a file split into cells."""

    has_tabs: bool
    width: int
    is_numbered: bool
    """True if each line starts with the word's number in its sentence, or with the sentence's number."""
    numbers_sentences: bool
    """True if that number is the sentence's, in a file without blank lines."""
    rows: Sequence[Sequence[str]]
    """The cells of the first words."""

    @classmethod
    def of(cls, top: Sequence[str]) -> Self | None:
        """Find the layout of a file's first lines, or return None if they are not columns of single words."""
        lines = [line for line in map(_bare, top) if line.strip() and not line.startswith(("#", DOCUMENT_START))]
        # Between tabs, a word may have a space. If every line has one, spaces separate columns too.
        is_aligned = all(" " in line for line in lines) and len({len(_spaced(line)) for line in lines}) == 1
        has_tabs = 2 * sum("\t" in line.strip() for line in lines) > len(lines) and not is_aligned
        rows = [_tabbed(line) if has_tabs else _spaced(line) for line in lines]
        widths = Counter(map(len, rows))
        width = max(widths, key=widths.__getitem__, default=0)
        rows = [cells for cells in rows if len(cells) == width]
        has_sentences = 2 * sum(any(map(_NOT_A_WORD.search, cells)) for cells in rows) >= len(rows)
        if width < 2 or has_sentences or 2 * len(rows) < len(lines):
            return None
        numbers = [cells[0] for cells in rows[_is_header(rows[0]) :]]
        is_numbered = width > 2 and all(map(_INDEX.fullmatch, numbers)) and not {"0", "1"}.isdisjoint(numbers)
        repeats = sum(number == following for number, following in pairwise(numbers))
        has_blank_lines = any(line.strip() and not before.strip() for before, line in pairwise(top))
        return cls(
            has_tabs, width, is_numbered, is_numbered and 3 * repeats >= len(numbers) and not has_blank_lines, rows
        )

    @property
    def is_conll_u(self) -> bool:
        return self.is_numbered and self.width == len(_CONLL_U)

    def cells(self, line: str) -> list[str]:
        if self.has_tabs and len(cells := _tabbed(line)) == self.width:
            return cells
        cells = _spaced(line)
        return [" ", *cells] if len(cells) == self.width - 1 and line.startswith(" ") else cells

    def is_comment(self, line: str, starts_sentence: bool) -> bool:
        """Tell a comment from the word `#`, and from a hashtag."""
        if not line.startswith("#"):
            return False
        is_unlike_a_word = len(self.cells(line)) != self.width or (self.has_tabs and "\t" not in line)
        return self.is_numbered or (starts_sentence and (is_unlike_a_word or bool(_COMMENT.match(line))))

    def entity_columns(self) -> list[int]:
        """List the columns whose values are mostly O, or nearly all O and tags such as B-PER."""

        def has_entities(cells: Sequence[str]) -> bool:
            num_tags = sum(bool(_ENTITY_TAG.fullmatch(cell)) for cell in cells)
            return num_tags >= max(0.9 * (len(cells) - 1), 1) or cells.count("O") >= max(len(cells) / 2, 2)

        return [place for place, cells in enumerate(zip(*self.rows, strict=True)) if has_entities(cells)]


def _bare(line: str) -> str:
    return line.removeprefix("\ufeff").rstrip(" \t\n")


def _tabbed(line: str) -> list[str]:
    return [cell.strip(" ") for cell in line.split("\t")]


def _spaced(line: str) -> list[str]:
    return _SPACES.split(line.lstrip(" \t"))  # Other kinds of space may be words.


@dataclass(frozen=True)
class Columns:
    """The places of a file's words and tags."""

    word: int
    tag: int
    header: Sequence[str] | None
    """The cells of a first line that names the columns."""
    names: Sequence[str]
    """A name for every column: the user's, the file's, the format's, or else one with its number."""

    @classmethod
    def of(
        cls, layout: Layout, top: Sequence[str], path: str, words: Need, tags: Need, given: Sequence[str] | None
    ) -> Self:
        if given and len(given) != layout.width:
            raise IsotronError(f"{path} has {layout.width} columns, but {COLUMN_NAMES} names {len(given)}.")
        first = layout.rows[0]
        names = list(map(plain_name, given or (first if _is_header(first) else _usual_names(layout, top))))
        word = _chosen_place(words, names, layout, path, WORD_COLUMNS)
        tag = _chosen_place(tags, names, layout, path, TAG_COLUMNS)
        if tag is None:
            entities = [place for place in layout.entity_columns() if place != word]
            if layout.is_numbered and len(entities) > 1:  # The last may have only nested entities.
                choices = " or ".join(str(place + 1) for place in entities)
                raise IsotronError(f"{path} has several columns of entity tags. Set {tags.key} to {choices}.")
            tag = entities[-1] if entities else layout.width - 1 - (word == layout.width - 1)
        if word is None:
            word = next((place for place in range(layout.is_numbered, layout.width) if place != tag), tag)
        if word == tag:
            raise IsotronError(f"{path}: {words.key} and {tags.key} both choose column {word + 1}.")
        others = [cells[tag] for cells in layout.rows[1:]]
        are_entities = all(map(_ENTITY_TAG.fullmatch, others)) and any(len(each) > 1 for each in others)
        is_header = _is_header(first) or (are_entities and not _ENTITY_TAG.fullmatch(first[tag]))
        spelt = list(given or (first if is_header else names))
        are_usable = len(set(spelt)) == layout.width
        numbered = [f"column_{number}" for number in range(1, layout.width + 1)]
        return cls(word, tag, first if is_header else None, spelt if are_usable else numbered)


def _is_header(cells: Sequence[str]) -> bool:
    names = list(map(plain_name, cells))
    has_names = _place(names, WORD_COLUMNS) is not None and _place(names, TAG_COLUMNS) is not None
    return has_names and not any(map(_ENTITY_TAG.fullmatch, cells))


def _usual_names(layout: Layout, top: Sequence[str]) -> Sequence[str]:
    if (declared := _bare(top[0])).startswith(_DECLARED_COLUMNS):
        return declared.removeprefix(_DECLARED_COLUMNS).split()[: layout.width]
    if layout.is_conll_u:
        return _CONLL_U
    is_conll_2003 = layout.width == len(_CONLL_2003) and not layout.is_numbered and 3 in layout.entity_columns()
    return _CONLL_2003 if is_conll_2003 else ()


def _place(names: Sequence[str], wanted: Sequence[str]) -> int | None:
    return next((names.index(name) for name in wanted if name in names), None)


def _chosen_place(need: Need, names: Sequence[str], layout: Layout, path: str, usual: Sequence[str]) -> int | None:
    """Find the column that the user chose by its name or its number, or else the one with a usual name."""
    chosen = plain_name(need.chosen[0]) if need.chosen else need.name
    numbers = [str(number) for number in range(1, layout.width + 1)]
    for choices in (names, numbers):
        if chosen in choices:
            return choices.index(chosen)
    if chosen in (need.name, *need.synonyms, *usual) and chosen not in _PARTS_OF_SPEECH:  # It may be for other files.
        return _place(names, usual)
    named = f"one of {', '.join(names)}" if names else f"a name from {COLUMN_NAMES}"
    raise IsotronError(
        f"{need.key} is {need.chosen[0]!r}, but {path} has no such column. Give a number from 1 to {layout.width}, "
        f"or {named}. Its first word has: {' '.join(layout.rows[0])[:200]}"
    )


def read_conll(
    file: TextIO, path: str, bad: BadRecords, layout: Layout, columns: Columns, words: Need, tags: Need, keeps_all: bool
) -> Iterator[Record]:
    """Yield a record for each sentence, with its words and its tags under the names that the recipe reads.

    With `keeps_all`, it also has the other columns and the sentence's comments.
    """
    advice = f"To read other columns, give their numbers in {words.key} and {tags.key}."
    how = Note(f"with words from column {columns.word + 1} and tags from column {columns.tag + 1}", False, advice)
    notes = {how}
    if columns.header and not _is_header(columns.header):
        notes.add(Note(f"after the line {' '.join(columns.header)[:60]!r}, which is skipped as a header"))
    for number, rows, comments in _sentences(file, path, bad, layout, columns, keeps_all):
        by_name = dict(zip(columns.names, map(list, zip(*rows, strict=True)), strict=True))
        texts, spelt = (by_name.pop(columns.names[place]) for place in (columns.word, columns.tag))
        tagged = [None if layout.is_conll_u and tag == "_" else tag for tag in spelt]
        others = [*by_name.items(), *[("comments", comments)] * bool(comments)] if keeps_all else []
        record = sentence_record(f"{path}:{number}", texts, tagged, words, tags, others)
        record.notes.update(notes)
        notes = {how}
        yield record


def sentence_record(
    origin: str, texts: list[str], tagged: list[str | None], words: Need, tags: Need, others: Iterable[tuple[str, Any]]
) -> Record:
    """Make a sentence's record. A field of `others` whose name is taken gets an underscore after it."""
    names = [need.chosen[0] if need.chosen else need.name for need in (words, tags)]
    fields: dict[str, Any] = dict(zip(names, (texts, tagged), strict=True))
    for name, value in others:
        fields[unused_name(name, fields)] = value
    notes = {_NO_BLANK_LINES} if len(texts) > _LONG_SENTENCE else set()
    return Record(origin, fields, notes)


def require_sentence_ends(origin: str, length: int) -> None:
    if length > MAX_WORDS:
        raise IsotronError(f"{origin}: the sentence {too_many('words', MAX_WORDS)} {_NO_BLANK_LINES.advice}")


def _sentences(
    file: TextIO, path: str, bad: BadRecords, layout: Layout, columns: Columns, keeps_comments: bool
) -> Iterator[tuple[int, list[list[str]], list[str]]]:
    """Yield the number of each sentence's first word's line, the cells of its words, and its comments."""
    first = 0
    last_number = ""
    rows: list[list[str]] = []
    comments: list[str] = []
    for number, whole in lines_of(file, path):
        line = _bare(whole)
        cells = layout.cells(line)
        if not line.strip() or DOCUMENT_START in cells[:2] or cells == columns.header:
            if rows:
                yield first, rows, comments
            rows, comments = [], []
        elif layout.is_comment(line, starts_sentence=not rows):
            comments += [line] * keeps_comments
        elif is_undecoded(line):
            bad.add(f"{path}:{number}", NOT_UNICODE)
        elif len(cells) != layout.width:
            bad.add(f"{path}:{number}", f"it should have {layout.width} columns like the others, but has {len(cells)}.")
        elif " " in cells[columns.tag]:
            bad.add(f"{path}:{number}", f"its tag, {cells[columns.tag][:60]!r}, has a space. Give each word a line.")
        elif not (layout.is_conll_u and not cells[0].isdigit()):  # Ranges such as 1-2 and empty nodes are not words.
            if layout.numbers_sentences and rows and cells[0] != last_number:
                yield first, rows, comments
                rows, comments = [], []
            first, last_number = first if rows else number, cells[0]
            rows.append(cells)
            require_sentence_ends(f"{path}:{first}", len(rows))
    if rows:
        yield first, rows, comments
