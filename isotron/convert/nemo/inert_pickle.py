"""Reads what a pickle says, and does none of it: no module is imported, and nothing that it names is called.

So an archive may name classes that are not installed, such as those of its megatron-core and Transformer Engine.
"""

import io
import pickle
from typing import Any

from isotron.errors import IsotronError


class Inert:
    """Stands in for any object. It keeps what the pickle would have built that object from."""

    name = ""
    """Of the class or the function, with its module."""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        self.entries = {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def read_pickle(content: bytes, name: str) -> Any:
    try:
        return _Unpickler(io.BytesIO(content)).load()
    except Exception as error:  # A pickle can fail in any way.
        raise IsotronError(f"{name} is damaged: {error}.") from error


def entries_of(mapping: Any) -> dict[Any, Any]:
    """Of a dict, or of the stand-in for an OrderedDict."""
    return mapping.entries if isinstance(mapping, Inert) else dict(mapping)
