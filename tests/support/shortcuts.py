"""Skips work that every test would otherwise repeat. Tests that start a fresh Python still do all of it."""

import hashlib
import os
import pickle

from isotron.data.records import dataset
from isotron.tasks import image_chat


def take_shortcuts():
    _cache_built_in_data()
    # A flush only matters after a power cut. `fstat` refuses the same bad descriptors, and waits for no disk.
    os.fsync = os.fstat
    # transformers takes longer to start its threads than to read a tiny model.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")


def _cache_built_in_data():
    """Tokenize the built-in records once in this process for each of the settings that key a file's token cache."""
    encode, tables = dataset.encode_records, {}

    def encode_once(name, records, formatter):
        if not name.startswith("built-in"):
            return encode(name, records, formatter)
        records = list(records)
        content = hashlib.sha256(pickle.dumps([(each.origin, each.fields) for each in records])).digest()
        key = name, content, type(formatter), repr(formatter.settings)
        if key not in tables:
            tables[key] = encode(name, records, formatter)
        return tables[key]

    dataset.encode_records = image_chat.encode_records = encode_once
