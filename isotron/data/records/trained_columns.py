"""The columns that a model was trained on. Its tokenizer's config stores them, so they survive every export."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from isotron.configs.data import Columns, RecordData
from isotron.data.text.tokenizer import Tokenizer

COLUMNS_KEY = "training_columns"


@dataclass(frozen=True, kw_only=True)
class TrainedColumns:
    """The keys of `model.data` that name columns, as the model's last training had them. None means the usual names."""

    text_key: Columns | None = None
    text_pair_key: Columns | None = None
    label_key: Columns | None = None
    ignored_fields: list[str] | None = None

    @classmethod
    def of(cls, data: RecordData) -> Self:
        texts = {key: getattr(data, key, None) for key in ("text_key", "text_pair_key")}
        return cls(**texts, label_key=data.train_ds.label_key, ignored_fields=data.ignored_fields)

    @classmethod
    def read(cls, model: Path) -> Self:
        """Read a stored model's columns. A model from elsewhere has none."""
        with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            stored = json.loads((model / "tokenizer_config.json").read_bytes())[COLUMNS_KEY]
            return TypeAdapter(cls).validate_python(stored)
        return cls()

    def store_in(self, tokenizer: Tokenizer) -> None:
        """Replace the columns that the tokenizer is saved with."""
        settings = tokenizer.backend.init_kwargs
        settings.pop(COLUMNS_KEY, None)
        if named := {key: value for key, value in asdict(self).items() if value is not None}:
            settings[COLUMNS_KEY] = named
