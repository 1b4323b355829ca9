"""The columns that a model was trained on. Its tokenizer's config stores them, so they survive every export."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter

from isotron.configs.bert_tasks import TextData
from isotron.configs.data import SPLITS, Columns, DataConfig, RecordData, RecordReading, Split
from isotron.configs.vision import NevaData
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.pairs import read_pair
from isotron.data.records.prompts import TemplateFormatter
from isotron.data.records.readers.first_rows import starts_with_data
from isotron.data.records.readers.sources import RecordSource, matching_names, open_records
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import BadRecordError, Cell, Record, plain_name
from isotron.data.records.texts import columns_of
from isotron.data.text.chat.conversation import Conversation
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError

COLUMNS_KEY = "training_columns"

PromptFormat = Literal["chat", "alpaca"]

_ROWS_EXAMINED = 50


@dataclass(frozen=True, kw_only=True)
class TrainedColumns:
    """The keys of `model.data` that name columns, as the model's last training had them."""

    text_key: Columns | None = None
    text_pair_key: Columns | None = None
    label_key: Columns | None = None
    column_names: list[str] | None = None
    column_map: dict[str, str] = field(default_factory=dict)
    ignored_fields: list[str] | None = None
    num_texts: int | None = field(default=None, compare=False)
    """1 for a classifier of single texts and 2 for one of pairs. No key says so if the columns had usual names."""
    prompt_format: PromptFormat | None = field(default=None, compare=False)
    """The layout that the training records' fields chose for their prompts, if they all chose the same."""

    @classmethod
    def read(cls, model: Path) -> Self:
        """Read a stored model's columns. A model from elsewhere has none."""
        with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            stored = json.loads((model / "tokenizer_config.json").read_bytes())[COLUMNS_KEY]
            return TypeAdapter(cls).validate_python(stored)
        return cls()

    @property
    def names(self) -> list[str]:
        """The names of all the columns that training chose."""
        keys = (self.text_key, self.text_pair_key, self.label_key)
        return [*(name for key in keys for name in columns_of(key)), *self.column_map.values()]

    def names_without_header(self, source: RecordSource, encoding: str | None, needs_labels: bool) -> list[str] | None:
        """Name a table's columns as in training, if it has as many and clearly starts with data and not a header."""
        if not (names := self.column_names):
            return None
        labels = set(map(plain_name, columns_of(self.label_key or self.column_map.get("label", "label"))))
        unlabelled = [name for name in names if plain_name(name) not in labels]
        for choice in [names] if needs_labels else [names, unlabelled]:
            records = _first_records(source, ReadOptions(column_names=choice, encoding=encoding), _ROWS_EXAMINED)
            rows = [list(record.fields.values()) for record in records]
            is_table = bool(rows) and all(isinstance(cell, Cell) for row in rows for cell in row)
            if is_table and set(map(plain_name, names)).isdisjoint(map(plain_name, rows[0])) and starts_with_data(rows):
                return choice
        return None

    def defaults_for(self, data: DataConfig) -> dict[str, Any]:
        """Return the keys under `model.data` that the config leaves unset, and whose columns all its files have."""
        if self == TrainedColumns() or not isinstance(data, RecordReading):
            return {}
        sources = {split: _sources(data, split) for split in SPLITS}
        everything = [source for split in SPLITS for source in sources[split]]
        keys: dict[str, Any] = {}
        if everything and not data.column_names:
            has_none = all(self.names_without_header(each, data.encoding, needs_labels=True) for each in everything)
            keys |= {"column_names": self.column_names} if has_none else {}
        names = data.column_names or keys.get("column_names")
        options = ReadOptions(field_names=self.names, encoding=data.encoding, column_names=names)
        firsts = {split: [row for each in sources[split] for row in _first_records(each, options)] for split in SPLITS}
        taken = set(map(plain_name, [*_configured(data).names, *(data.ignored_fields or ())]))

        def are_present(key: Columns | None, *splits: Split) -> bool:
            records = [record for split in splits or SPLITS for record in firsts[split]]
            columns = columns_of(key)
            is_free = bool(records and columns) and taken.isdisjoint(map(plain_name, columns))
            return is_free and all(record.column_for(name) for record in records for name in columns)

        mapped = {name: column for name, column in self.column_map.items() if are_present(column)}
        keys |= {"column_map": mapped} if mapped and not data.column_map else {}
        if data.ignored_fields is None and (ignored := list(filter(are_present, self.ignored_fields or ()))):
            keys["ignored_fields"] = ignored
        if not isinstance(data, TextData):  # The other recipes' labels are named by the prompt template.
            return keys
        for key in ("text_key", "text_pair_key"):
            if not data.text_key and not getattr(data, key) and are_present(getattr(self, key)):
                keys[key] = getattr(self, key)
        for split in SPLITS:
            if not data.files(split).label_key and are_present(self.label_key, split if firsts[split] else "train"):
                keys[f"{split}_ds.label_key"] = self.label_key
        return keys


def remember_columns(tokenizer: Tokenizer, data: DataConfig) -> None:
    """Store the columns of the config's training files, in place of those of any earlier training."""
    if isinstance(data, RecordReading) and _file_names(data, "train"):
        settings = tokenizer.backend.init_kwargs
        settings.pop(COLUMNS_KEY, None)
        if named := {key: value for key, value in asdict(_configured(data)).items() if value}:
            settings[COLUMNS_KEY] = named


def remember_num_texts(tokenizer: Tokenizer, num_texts: int) -> None:
    _remember(tokenizer, num_texts=num_texts)


def remember_prompt_format(formatter: TemplateFormatter, data: RecordData) -> None:
    """Store the layout of the prompts, if the first records of all training files agree on one."""
    firsts = (_first_records(each, formatter.read_options, _ROWS_EXAMINED) for each in _sources(data, "train"))
    records = (record.without(data.ignored_fields or ()) for record in chain.from_iterable(firsts))
    with suppress(BadRecordError, IsotronError):
        formats = {_prompt_format(formatter, formatter.expanded(record)[0]) for record in records}
        if len(formats) == 1 and None not in formats:
            _remember(formatter.tokenizer, prompt_format=formats.pop())


def _prompt_format(formatter: TemplateFormatter, record: Record) -> PromptFormat | None:
    formats = formatter.formats
    formatted = read_pair(record, formats)[0] if formatter.shares_prompt else formatter.formatted(record)
    if isinstance(formatted, Conversation):
        return "chat"
    has_template = not formats.goes_by_fields or formats.remembered_for(record)
    return "alpaca" if record.has("instruction") and not has_template else None


def _remember(tokenizer: Tokenizer, **facts: Any) -> None:
    settings = tokenizer.backend.init_kwargs
    settings[COLUMNS_KEY] = settings.get(COLUMNS_KEY, {}) | facts


def _configured(data: RecordReading) -> TrainedColumns:
    columns = TrainedColumns(
        column_names=data.column_names, column_map=data.column_map, ignored_fields=data.ignored_fields
    )
    if not isinstance(data, TextData):
        return columns
    return replace(columns, text_key=data.text_key, text_pair_key=data.text_pair_key, label_key=data.train_ds.label_key)


def _file_names(data: RecordReading, split: Split) -> list[str]:
    if isinstance(data, NevaData):
        return list(filter(None, [data.path(split)]))
    return data.files(split).file_names or [] if isinstance(data, RecordData) else []


def _sources(data: RecordReading, split: Split) -> list[RecordSource]:
    """Open a split's files. A wrong name is left for the loader to report, if the command reads that split."""
    key = f"model.data.{split}_ds.file_names"
    with suppress(IsotronError):
        return [open_records(name, key) for each in _file_names(data, split) for name in matching_names(each, key)]
    return []


class _EndsAtOnce(BadRecords):
    def add(self, origin: str, problem: object) -> None:
        raise IsotronError(f"{origin}: {problem}")


def _first_records(source: RecordSource, options: ReadOptions, count: int = 1) -> list[Record]:
    """Read the first records, or none if any of them is bad."""
    with suppress(IsotronError):
        return list(islice(source.records(_EndsAtOnce(), options), count))
    return []
