"""Writes training's settings into a tokenizer's chat template, so that every server prompts the model alike.

A saved model and its exports keep the template. transformers, vLLM and others then need no arguments to render it as
it was trained.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.conversation import Conversation
from isotron.data.text.chat.template import QUESTION, ChatTemplate
from isotron.data.text.tokenizer import Tokenizer, adds_bos

_END = "{% endif %}{# as in training #}\n"
_LINE = re.compile(r"^\{% if (\w+) .*" + re.escape(_END), re.MULTILINE)
_BOS_LINE = "{% if bos_token is defined %}{{ bos_token }}" + _END


def set_template_arguments(tokenizer: Tokenizer, kwargs: Mapping[str, Any]) -> None:
    """Make `kwargs` the template's defaults. Earlier defaults stay, unless `kwargs` gives them a new value or None."""
    lines = {name: "" if value is None else _default_line(name, value) for name, value in kwargs.items()}
    _rewrite(tokenizer, lambda source: _with_lines(source, lines))


def replace_template(tokenizer: Tokenizer, source: str | Mapping[str, str]) -> None:
    """Replace the tokenizer's template, keeping the defaults of the arguments that the new one reads."""
    old = tokenizer.backend.chat_template
    texts = old.values() if isinstance(old, Mapping) else [old or ""]
    lines = {line[1]: line[0] for text in texts for line in _LINE.finditer(text) if line[0] != _BOS_LINE}
    tokenizer.backend.chat_template = source
    _rewrite(tokenizer, lambda new: _with_lines(new, lines))


def write_bos(tokenizer: Tokenizer, name: str) -> None:
    """Make the template start with BOS if the tokenizer does, because `apply_chat_template` adds no token itself."""

    def with_bos(source: str) -> str:
        source = source.replace(_BOS_LINE, "")
        with suppress(BadRecordError):  # Each record will report why the template fails.
            text = ChatTemplate(tokenizer, source, name, {}).render(Conversation([QUESTION]))
            if tokenizer.backend.bos_token and adds_bos(tokenizer) and tokenizer.backend.bos_token not in text:
                return _BOS_LINE + source
        return source

    _rewrite(tokenizer, with_bos)


def _rewrite(tokenizer: Tokenizer, change: Callable[[str], str]) -> None:
    backend = tokenizer.backend
    if isinstance(backend.chat_template, Mapping):  # A tokenizer may have a second template for tools.
        backend.chat_template = {name: change(source) for name, source in backend.chat_template.items()}
    elif backend.chat_template is not None:
        backend.chat_template = change(backend.chat_template)


def _with_lines(source: str, lines: Mapping[str, str]) -> str:
    """Put each argument's line before `source`, in place of its earlier one, if the template reads that argument."""
    words = set(re.findall(r"\w+", _LINE.sub("", source)))
    kept = _LINE.sub(lambda line: "" if line[1] in lines else line[0], source)
    return "".join(line for name, line in lines.items() if name in words and name.isidentifier()) + kept


def _default_line(name: str, value: Any) -> str:
    # transformers passes None for its own arguments that the caller leaves out, such as `documents`.
    return f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {_literal(value)} %}}{_END}"


def _literal(value: Any) -> str:
    """Write a JSON value in Jinja's syntax."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
