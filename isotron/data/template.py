"""Fills a `prompt_template` with a record's fields, as tokens, within a length limit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from isotron.configs.data import Formatting
from isotron.data.records import Record
from isotron.data.tokenizer import Tokenizer, adds_bos
from isotron.errors import IsotronError

_PLACEHOLDER = re.compile(r"( *)\{([\w.-]+)\}")
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", "\\\\": "\\"}


@dataclass(frozen=True)
class Piece:
    """Literal text, or a field with the spaces that stood before its placeholder."""

    text: str
    field: str | None = None

    def render(self, record: Record) -> str:
        if self.field is None:
            return self.text
        value = record.fields[self.field].strip(" ")
        return self.text + value if value else ""


@dataclass(frozen=True)
class Encoded:
    ids: np.ndarray
    answer_start: int
    truncated: bool


class Template:
    def __init__(self, formatting: Formatting, tokenizer: Tokenizer, max_length: int, key: str) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._trim_left = formatting.truncation_method == "left"
        self._pieces = _parse(formatting.prompt_template)
        self.field_names = list(dict.fromkeys(piece.field for piece in self._pieces if piece.field))

        label = self._pieces[-1].field if self._pieces else None
        if label is None or formatting.label_key not in (None, label):
            raise IsotronError(
                f"{key}.prompt_template is {formatting.prompt_template!r}, but must end with the label's "
                f"placeholder, {{{formatting.label_key or 'output'}}}. {key}.label_key names the label."
            )
        trimmed = self._fields_to_trim(formatting.truncation_field, label, key)
        self._trimmed = [i for i, piece in enumerate(self._pieces) if piece.field in trimmed]

        add_bos = adds_bos(tokenizer) if formatting.add_bos is None else formatting.add_bos
        self._bos = _special_token(add_bos, tokenizer.bos_id, f"{key}.add_bos")
        self._eos = _special_token(formatting.add_eos, tokenizer.eos_id, f"{key}.add_eos")

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        # Piece by piece, so that no token straddles the border between prompt and answer.
        columns = [self._tokenizer.texts_to_ids([p.render(record) for record in records]) for p in self._pieces]
        return [self._join(list(pieces)) for pieces in zip(*columns, strict=True)]

    def _join(self, pieces: list[list[int]]) -> Encoded:
        opening = next((piece for piece in pieces if piece), [])
        has_own_bos = bool(self._bos) and opening[:1] == self._bos
        if has_own_bos:  # Set aside, so that it is neither doubled nor trimmed.
            del opening[0]
        excess = len(self._bos) + sum(map(len, pieces)) + len(self._eos) - self._max_length
        if excess > 0:
            self._trim(pieces, excess)
        prompt = [*self._bos, *(token for piece in pieces[:-1] for token in piece)]
        ids = [*prompt, *pieces[-1], *self._eos][: self._max_length]
        return Encoded(np.array(ids, np.int32), len(prompt), truncated=excess > 0)

    def _trim(self, pieces: list[list[int]], excess: int) -> None:
        """Take `excess` tokens evenly from the truncation fields. Longer ones make up for shorter ones."""
        shortest_first = sorted(self._trimmed, key=lambda i: len(pieces[i]))
        for done, i in enumerate(shortest_first):
            cut = min(len(pieces[i]), excess // (len(shortest_first) - done))
            pieces[i] = pieces[i][cut:] if self._trim_left else pieces[i][: len(pieces[i]) - cut]
            excess -= cut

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


def _parse(template: str) -> list[Piece]:
    template = re.sub(r"\\[ntr\\]", lambda escape: _ESCAPES[escape[0]], template)
    pieces, done = [], 0
    for placeholder in _PLACEHOLDER.finditer(template):
        pieces += [Piece(template[done : placeholder.start()]), Piece(*placeholder.groups())]
        done = placeholder.end()
    pieces.append(Piece(template[done:]))
    return [piece for piece in pieces if piece.text or piece.field]


def _special_token(wanted: bool, token_id: int | None, key: str) -> list[int]:
    if not wanted:
        return []
    if token_id is None:
        raise IsotronError(f"{key} is true, but the tokenizer has no such token. Set it to false.")
    return [token_id]
