"""Fills a `prompt_template` with a record's fields, giving pieces of text."""

import re
from collections.abc import Callable

from isotron.configs.limits import require_at_most
from isotron.data.records.record import BadRecordError, Record, as_numbers
from isotron.data.text.piece import Piece

MAX_PLACEHOLDERS = 1000
MAX_FILLED_CHARACTERS = 2**27

_PLACEHOLDER = re.compile(r"((?<! ) *+)\{ *+([\w#][\w ./#%?!()'-]*+)\}")
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", "\\\\": "\\"}


class PromptTemplate:
    def __init__(self, text: str, key: str, is_trimmed: Callable[[str, bool], bool]) -> None:
        """Parse a template. `is_trimmed(name, is_label)` says whether a field may be truncated."""
        self._key = key
        self._parts = _parse(text)
        require_at_most(sum(bool(name) for _, name in self._parts), MAX_PLACEHOLDERS, f"The number of fields in {key}")
        self.field_names = list(dict.fromkeys(name for _, name in self._parts if name))
        self.label = self._parts[-1][1] if self._parts else None
        self._trimmed = {name for name in self.field_names if is_trimmed(name, name == self.label)}

    def fill(self, record: Record, label: str | None = None, keeps_indentation: bool = True) -> list[Piece]:
        """Fill in the fields. The last piece is the answer, which is taken from the field `label` if that is given."""
        pieces: list[Piece] = []
        size = 0
        for number, (text, name) in enumerate(self._parts, start=1):
            is_answer = number == len(self._parts)
            ids = []
            is_indented = False
            source = label if is_answer and label else name
            if source and source.endswith("_ids"):
                text = ""
                ids = self._ids(record, source)
            elif source:
                value = record.text(source, self._key).rstrip(" ")
                starts_a_line = not text and bool(pieces) and pieces[-1].text.endswith("\n")
                is_indented = (
                    keeps_indentation and value.startswith(" ") and (is_answer or starts_a_line or "\n" in value)
                )
                # An indented value's own spaces replace those before its placeholder.
                text = value if is_indented or not value else text + value.lstrip(" ")
            size += len(text) + len(ids)
            if size > MAX_FILLED_CHARACTERS:
                raise BadRecordError(f"it fills {self._key} past the limit of {MAX_FILLED_CHARACTERS:,} characters.")
            piece = Piece(text, ids, is_answer, trimmable=name in self._trimmed, is_input=bool(name) and not is_answer)
            pieces.append(piece._replace(continues=is_indented and bool(pieces)))
        return pieces

    def _ids(self, record: Record, name: str) -> list[int]:
        ids = as_numbers(record.require(name, self._key), f"the field {name!r}")
        if not isinstance(ids, list) or not all(each.is_integer() and 0 <= each < 2**31 for each in ids):
            raise BadRecordError(f"the field {name!r} should be a list of token ids, as its name ends in _ids.")
        return list(map(int, ids))


def _parse(template: str) -> list[tuple[str, str | None]]:
    """Split a template into literal texts and fields. A field's text is the spaces before its placeholder."""
    template = re.sub(r"\\[ntr\\]", lambda escape: _ESCAPES[escape[0]], template)
    parts: list[tuple[str, str | None]] = []
    done = 0
    for placeholder in _PLACEHOLDER.finditer(template):
        parts += [(template[done : placeholder.start()], None), (placeholder[1], placeholder[2].rstrip(" "))]
        done = placeholder.end()
    parts.append((template[done:], None))
    return [(text, name) for text, name in parts if text or name]
