"""A `prompt_template`, which lays a record's fields out as pieces of text."""

import re

from isotron.configs.data import Formatting
from isotron.data.encoding import Piece
from isotron.data.records import Record
from isotron.errors import IsotronError

_PLACEHOLDER = re.compile(r"( *)\{([\w.-]+)\}")
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", "\\\\": "\\"}


class Template:
    def __init__(self, formatting: Formatting, key: str) -> None:
        self._key = f"{key}.prompt_template"
        self._parts = _parse(formatting.prompt_template)
        self.field_names = list(dict.fromkeys(name for _, name in self._parts if name))
        label = self._parts[-1][1] if self._parts else None
        if label is None or formatting.label_key not in (None, label):
            raise IsotronError(
                f"{self._key} is {formatting.prompt_template!r}, but must end with the label's "
                f"placeholder, {{{formatting.label_key or 'output'}}}. {key}.label_key names the label."
            )
        self._trimmed = self._fields_to_trim(formatting.truncation_field, label, key)

    def fill(self, record: Record) -> tuple[list[Piece], Piece]:
        """The prompt and the answer."""
        pieces = []
        for text, name in self._parts:
            if name is not None:
                value = record.text(name, self._key).strip(" ")
                text = text + value if value else ""
            pieces.append(Piece(text, trimmable=name in self._trimmed))
        return pieces[:-1], pieces[-1]._replace(supervised=True)

    def _fields_to_trim(self, setting: str | None, label: str, key: str) -> set[str]:
        if setting == "auto":
            return set(self.field_names) - {label}
        names = {name.strip() for name in setting.split(",")} if setting else set()
        if unknown := sorted(names - set(self.field_names)):
            raise IsotronError(
                f"{key}.truncation_field names {unknown[0]!r}, but the template's fields are "
                f"{', '.join(self.field_names)}."
            )
        return names


def _parse(template: str) -> list[tuple[str, str | None]]:
    """Literal texts, and each field's name with the spaces that stood before its placeholder."""
    template = re.sub(r"\\[ntr\\]", lambda escape: _ESCAPES[escape[0]], template)
    parts: list[tuple[str, str | None]] = []
    done = 0
    for placeholder in _PLACEHOLDER.finditer(template):
        parts += [(template[done : placeholder.start()], None), (placeholder[1], placeholder[2])]
        done = placeholder.end()
    parts.append((template[done:], None))
    return [(text, name) for text, name in parts if text or name]
