"""A special token's name in a user's or a tool's text becomes that token, and can forge a turn. Or it stays text."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from isotron.data.records import notes
from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.conversation import PLACEHOLDER
from isotron.data.text.piece import Span
from isotron.data.text.tokenizer import Tokenizer

_ESCAPE = "\ufdd0"
"""A noncharacter. Inside a name, it keeps the tokenizer from seeing the token; the normalizer then removes it."""


def unescaped(text: str) -> str:
    return text.replace(_ESCAPE, "")


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer, as_text: bool) -> None:
        self._tokenizer = tokenizer
        self._as_text = as_text

    def guarded(self, text: str, found: set[notes.Note]) -> str:
        """`text` comes from a user or a tool. `found` is told if it names a special token."""
        if self._as_text and _ESCAPE in text:
            raise BadRecordError("it has the noncharacter U+FDD0, which is not text.")
        if not self._names.search(text):
            return text
        found.add(notes.SPECIAL_TOKEN_AS_TEXT if self._as_text else notes.SPECIAL_TOKEN)
        return self._names.sub(lambda name: name[0][0] + _ESCAPE + name[0][1:], text) if self._as_text else text

    def has_escapes(self, text: str) -> bool:
        return self._as_text and _ESCAPE in text

    def plain(self, text: str) -> str:
        return unescaped(text) if self._as_text else text

    def to_ids(self, text: str) -> list[int]:
        """Of a text that `guarded` may have changed."""
        return self.to_ids_and_offsets(text)[0] if self.has_escapes(text) else self._tokenizer.text_to_ids(text)

    def to_ids_and_offsets(self, text: str) -> tuple[list[int], Sequence[Span]]:
        encoded = self._unescaping.encode(text, add_special_tokens=False)
        ids: list[int] = []
        offsets: list[Span] = []
        for token_id, (start, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            # A Unigram vocabulary has the special tokens among its own pieces, and would find them again.
            is_forged = token_id in self._guarded_ids and _ESCAPE in text[start:stop]
            spelt = self._spelt_out(unescaped(text[start:stop])) if is_forged else [token_id]
            ids += spelt
            offsets += [(start, stop)] * len(spelt)
        return ids, offsets

    def _spelt_out(self, name: str) -> list[int]:
        return [token.id for character in name for token in self._unescaping.model.tokenize(character)]

    @cached_property
    def _guarded_ids(self) -> dict[int, str]:
        """Some tokenizers, DeepSeek's among them, do not call their turns' markers special."""
        backend = self._tokenizer.backend
        template = str(backend.chat_template)
        return {
            token_id: token.content
            for token_id, token in backend.added_tokens_decoder.items()
            if token.special or (token.content.startswith(("<", "[")) and token.content in template)
            if len(token.content.strip()) > 1 and token.content != PLACEHOLDER
        }

    @cached_property
    def _names(self) -> re.Pattern[str]:
        names = sorted(self._guarded_ids.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, names)) or "(?!)")

    @cached_property
    def _unescaping(self) -> Any:
        backend = self._tokenizer.backend
        if not backend.is_fast:
            raise BadRecordError("model.data.special_tokens_as_text needs a tokenizer with a tokenizer.json.")
        settings = json.loads(backend.backend_tokenizer.to_str())
        for token in settings["added_tokens"]:
            if token["id"] in self._guarded_ids:
                token["normalized"] = False  # Or it would be looked for after the escape is gone.
        removal = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        steps = [removal, settings["normalizer"]] if settings["normalizer"] else [removal]
        settings |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "padding": None, "truncation": None}
        return tokenizers.Tokenizer.from_str(json.dumps(settings))
