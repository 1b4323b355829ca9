"""Finds the texts that an encoder reads: in the columns that options name, those of training, or the usual ones."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from isotron.commands.predict.predictor import missing_column
from isotron.configs.data import Columns
from isotron.data.records.record import Record, plain_name
from isotron.data.records.texts import PARTNER_FIELDS, columns_of, joined_text
from isotron.data.records.trained_columns import TrainedColumns

K = TypeVar("K", bound=Columns | None)


class TextColumns:
    def __init__(
        self,
        options: Mapping[str, Any],
        trained: TrainedColumns,
        usual: Sequence[str],
        usual_pairs: Sequence[tuple[str, str]] = (),
    ) -> None:
        """Set up the search. A usual name that held the labels in training is never taken for a text."""
        self._chosen: Columns | None = options.get("text_key")
        self._chosen_pair: Columns | None = options.get("text_pair_key")
        self._trained = trained
        labels = set(map(plain_name, columns_of(trained.label_key or trained.column_map.get("label"))))
        self._usual = [name for name in usual if name not in labels]
        self._pairs = [pair for pair in usual_pairs if labels.isdisjoint(pair) and trained.num_texts != 1]
        self.names = [*columns_of(self._chosen), *columns_of(self._chosen_pair), *trained.names, *usual]
        """Every column that may be read, and the labels'."""

    def first(self, record: Record, *also_trained: Columns | None) -> Columns:
        if self._chosen:
            return require_columns(record, self._chosen, "--text-key")
        trained = list(filter(None, [self._trained.text_key, *also_trained]))
        if key := next((key for key in trained if _has(record, key)), None):
            return key
        paired = [first for first, second in self._pairs if record.first_of(second)]
        if name := record.first_of(*paired, *self._usual) or next(filter(record.is_present, self._usual), None):
            return name
        if known := [*columns_of(self._trained.text_key), *self._trained.column_map.values()]:
            lacking = next((name for name in known if not record.is_present(name)), known[0])
            raise missing_column(record, f"{lacking!r}, which the model was trained on", "--text-key")
        raise missing_column(record, f"{self._usual[0]!r}, or of another usual name", "--text-key")

    def second(self, record: Record, first: Columns) -> Columns | None:
        """Return the column with the second text of a classifier's pair, or None if the first text stands alone."""
        trained = self._trained.text_pair_key or self._trained.column_map.get("text_pair")
        if self._chosen_pair:
            return require_columns(record, self._chosen_pair, "--text-pair-key")
        if trained and _has(record, trained):
            return trained
        if name := record.first_of(*(second for name, second in self._pairs if name == first)):
            return name
        if trained:
            raise missing_column(record, f"{trained!r}, which the model was trained on", "--text-pair-key")
        if self._trained.num_texts == 2:
            raise missing_column(record, "for a second text, and the model was trained on pairs", "--text-pair-key")
        is_open = self._trained.num_texts is None and not self._chosen
        partner = PARTNER_FIELDS.get(first) if isinstance(first, str) and is_open else None
        return partner and require_columns(record, partner, "--text-pair-key")


def value_of(record: Record, key: Columns) -> Any:
    """Return a column's value, or the texts of several columns, joined as in training."""
    return record.get(key) if isinstance(key, str) else joined_text(record, key, "the model").text


def name_of(record: Record, key: Columns) -> str:
    """Name a column as the file does, for a message."""
    return " + ".join(repr(record.column_for(name) or name) for name in columns_of(key))


def _has(record: Record, key: Columns) -> bool:
    return all(map(record.is_present, columns_of(key)))


def require_columns(record: Record, key: K, flag: str) -> K:
    """Return `key` if the record has its columns. Otherwise the error says that `flag` can name others."""
    for name in columns_of(key):
        if not record.is_present(name):
            raise missing_column(record, repr(name), flag)
    return key
