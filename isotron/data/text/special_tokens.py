"""Escapes special tokens' names in text from users and tools, where such a token could forge a turn."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from isotron.data.records import notes
from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.conversation import PLACEHOLDER
from isotron.data.text.chat.template import TAG
from isotron.data.text.piece import Piece, Span
from isotron.data.text.tokenizer import USER_TOKENS, Tokenizer
from isotron.errors import IsotronError

_ESCAPE = "\ufdd0"
"""A noncharacter. Inside a name, it keeps the tokenizer from seeing the token; the normalizer then removes it."""
_SENTINEL = re.compile(r"<extra_id_\d+>")
_ENDING = re.compile(r"^[<\[]/|end|stop|eo[stm]", re.IGNORECASE)
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")
"""Matches names such as <|user|>, which a template may build from a role, so that its source lacks them."""


def spelt_escapes(text: str) -> int:
    """Count the escapes that a template has spelt out, as JSON and Python's `repr` do. The normalizer misses those."""
    return text.count(ascii(_ESCAPE).strip("'"))


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer, as_text: bool) -> None:
        self._tokenizer = tokenizer
        self._as_text = as_text

    def guarded(self, text: str, found: set[notes.Note], is_meant: Callable[[str], bool] | None = None) -> str:
        """Escape the special tokens' names in `text`, except those that `is_meant` accepts. Add a note to `found`."""
        if self.has_escapes(text):
            raise BadRecordError("it has the noncharacter U+FDD0, which is not text.")
        names = {name for name in set(self._names.findall(text)) if not (is_meant and is_meant(name))}
        if not names:
            return text
        found.add(notes.SPECIAL_TOKEN_AS_TEXT if self._as_text else notes.SPECIAL_TOKEN)
        if not self._as_text:
            return text
        return self._names.sub(lambda name: name[0][0] + _ESCAPE * (name[0] in names) + name[0][1:], text)

    def guarded_pieces(self, pieces: Sequence[Piece], found: set[notes.Note], adds_bos: bool) -> list[Piece]:
        """Escape the user's fields in one sequence's prompt.

        A field that opens the sequence stays unescaped if it is a chat that was already rendered. So does a leading
        BOS, which would be added there anyway.
        """
        guarded = list(pieces)
        first = next((index for index, piece in enumerate(pieces) if piece.text or piece.ids), None)
        for index, piece in enumerate(pieces):
            if not piece.is_input:
                continue
            if index == first and self._is_rendered_chat(piece.text):
                found.add(notes.RENDERED_PROMPT)
                continue
            bos = self._tokenizer.backend.bos_token if index == first and adds_bos else None
            start = bos if bos and piece.text.startswith(bos) else ""
            guarded[index] = piece._replace(text=start + self.guarded(piece.text.removeprefix(start), found))
        return guarded

    def _is_rendered_chat(self, text: str) -> bool:
        """Tell whether `text` starts with a marker that ends no answer, and has another marker after it."""
        if not (first := self._markers.match(text)):
            return False
        return first[0] not in self._ends and self._markers.search(text, first.end()) is not None

    def has_escapes(self, text: str) -> bool:
        return self._as_text and _ESCAPE in text

    def plain(self, text: str) -> str:
        """Remove the escapes that `guarded` added."""
        return text.replace(_ESCAPE, "") if self._as_text else text

    def to_ids(self, text: str) -> list[int]:
        """Tokenize a text that `guarded` may have escaped."""
        return self.to_ids_and_offsets(text)[0] if self.has_escapes(text) else self._tokenizer.text_to_ids(text)

    def field_to_ids(self, text: str) -> list[int]:
        """Tokenize an escaped field. All special names in it are text, so a slow tokenizer can do this too."""
        backend = self._tokenizer.backend
        if backend.is_fast:
            return self.to_ids(text)
        return backend(self.plain(text), add_special_tokens=False, split_special_tokens=True)["input_ids"]

    def to_ids_and_offsets(self, text: str) -> tuple[list[int], Sequence[Span]]:
        encoded = self._unescaping.encode(text, add_special_tokens=False)
        ids: list[int] = []
        offsets: list[Span] = []
        for token_id, (start, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            # A Unigram vocabulary has the special tokens among its own pieces, and would find them again.
            is_forged = token_id in self._guarded_ids and _ESCAPE in text[start:stop]
            spelt = self._spelt_out(self.plain(text[start:stop])) if is_forged else [token_id]
            ids += spelt
            offsets += [(start, stop)] * len(spelt)
        return ids, offsets

    def _spelt_out(self, name: str) -> list[int]:
        return [token.id for character in name for token in self._unescaping.model.tokenize(character)]

    @cached_property
    def _guarded_ids(self) -> dict[int, str]:
        """The special tokens, and the added ones that a chat template writes, such as DeepSeek's markers.

        T5's sentinels, the image placeholder and a user's own tokens are left out, since users are meant to write them.
        """
        of_user = set(self._tokenizer.backend.init_kwargs.get(USER_TOKENS, []))
        template = str(self._tokenizer.backend.chat_template)
        return {
            token_id: name
            for token_id, token in self._tokenizer.backend.added_tokens_decoder.items()
            if len((name := token.content).strip()) > 1 and name != PLACEHOLDER
            if (name.startswith(("<", "[")) and name in template)
            or ((token.special or _BARRED.fullmatch(name)) and not _SENTINEL.fullmatch(name) and name not in of_user)
        }

    @cached_property
    def special_names(self) -> set[str]:
        return {token.content for token in self._tokenizer.backend.added_tokens_decoder.values() if token.special}

    @cached_property
    def _names(self) -> re.Pattern[str]:
        return _any_of(self._guarded_ids.values())

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """A pattern for the guarded names and the chat template's tags, which need not be tokens."""
        return _any_of([*self._guarded_ids.values(), *TAG.findall(str(self._tokenizer.backend.chat_template))])

    @cached_property
    def _ends(self) -> set[str]:
        """The names of the tokens that end a text or a turn."""
        backend = self._tokenizer.backend
        names = {name for name in self._guarded_ids.values() if _ENDING.search(name)}
        return names | {backend.eos_token}

    @cached_property
    def _unescaping(self) -> Any:
        backend = self._tokenizer.backend
        if not backend.is_fast:
            raise IsotronError(
                "A chat has a special token's name, and only a tokenizer with a tokenizer.json can keep that text. "
                "Set model.data.special_tokens_as_text=false to read it as the token."
            )
        settings = json.loads(backend.backend_tokenizer.to_str())
        for token in settings["added_tokens"]:
            if token["id"] in self._guarded_ids:
                token["normalized"] = False  # Otherwise it would be matched after the escape is removed.
        removal = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        steps = [removal, settings["normalizer"]] if settings["normalizer"] else [removal]
        settings |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "padding": None, "truncation": None}
        return tokenizers.Tokenizer.from_str(json.dumps(settings))


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(set(names), key=len, reverse=True))) or "(?!)")
