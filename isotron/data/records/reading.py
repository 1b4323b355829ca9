"""Describes the fields that a recipe needs from a file of records, and the user's settings for reading it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from isotron.configs.data import RecordReading
from isotron.data.records.notes import Note
from isotron.data.records.record import Record, plain_name

COLUMN_MAP = "model.data.column_map"


@dataclass(frozen=True)
class Need:
    """A field that a recipe reads, described so that an error can say which of a file's columns might be it."""

    name: str
    """The field's usual name."""
    kind: Literal["text", "texts", "label", "labels", "number", "words", "tags", "chat", "image"]
    """The type of the field's values. With `texts` and `labels`, its key may name several columns."""
    synonyms: Sequence[str] = ()
    key: str | None = COLUMN_MAP
    """The config key that names the field's column, or None if the recipe's own error gives the advice."""
    chosen: Sequence[str] = ()
    """The columns that the key names now."""

    @property
    def names(self) -> Sequence[str]:
        """The columns that the user chose, or else the field's usual names."""
        return self.chosen or [self.name, *self.synonyms]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    field_names: Sequence[str] = ()
    """All fields that the recipe may read. They tell a table's header from a title above it, and from data."""
    needs: Sequence[Need] = ()
    encoding: str | None = None
    column_names: Sequence[str] | None = None
    column_map: Mapping[str, str] = field(default_factory=dict)
    guesses_columns: bool = False
    """True if a table without a header may be read as labelled texts, where it can be nothing else."""
    is_verbatim: bool = False
    """True to keep a table's blank rows, repeated headers and unread columns, for output that must match it."""

    @classmethod
    def of(cls, reading: RecordReading, field_names: Sequence[str], needs: Sequence[Need] = (), **others: Any) -> Self:
        chosen = [name for need in needs for name in need.chosen]
        return cls(
            field_names=[*field_names, *chosen, *reading.column_map.values()],
            needs=needs,
            encoding=reading.encoding,
            column_names=reading.column_names,
            column_map=reading.column_map,
            **others,
        )

    def need(self, kind: str) -> Need | None:
        return next((need for need in self.needs if need.kind == kind), None)

    def with_mapped_column(self, need: Need) -> Need:
        """Choose the column that `column_map` has for a field, unless the field's own key chooses one."""
        names = (need.name, *need.synonyms)
        mapped = [column for name, column in self.column_map.items() if plain_name(name) in names]
        return replace(need, chosen=need.chosen or mapped[:1])


def with_column_map(records: Iterable[Record], column_map: Mapping[str, str]) -> Iterator[Record]:
    """Let each record answer to the usual names of its mapped columns. Its `fields` keep the file's names."""
    columns = {plain_name(name): column for name, column in column_map.items()}
    for record in records:
        absent = [column for column in columns.values() if not record.column_for(column)]
        record.notes.update(Note(f"without the column {column!r}, which {COLUMN_MAP} names") for column in absent)
        yield replace(record, column_map=columns)
