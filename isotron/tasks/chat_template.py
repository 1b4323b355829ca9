"""Gives a tokenizer the template that `model.data.chat_template` names: a file, a known format or another model's."""

import os
from contextlib import suppress
from pathlib import Path

from isotron.convert.location import locate
from isotron.data.records.record import BadRecordError
from isotron.data.text.added_tokens import add_markers, end_markers
from isotron.data.text.chat.conversation import Conversation
from isotron.data.text.chat.defaults import replace_template, set_template_arguments
from isotron.data.text.chat.masks import Chat
from isotron.data.text.chat.template import QUESTION
from isotron.data.text.chat.well_known import FORMATS, ChatFormat
from isotron.data.text.tokenizer import HUB_SCHEME, Tokenizer, add_stop_ids, load_tokenizer
from isotron.errors import IsotronError, did_you_mean, first_line

_KEY = "model.data.chat_template"


def use_chat_template(tokenizer: Tokenizer, name: str) -> None:
    """Replace the tokenizer's template. A format or a model also brings its markers and its stop tokens."""
    path = Path(name).expanduser()
    if os.path.isfile(path):  # noqa: PTH113  pathlib raises on a long name, such as a pasted template.
        try:
            replace_template(tokenizer, path.read_text("utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise IsotronError(f"{_KEY} should be a Jinja file: {error}") from error
        return
    chosen = FORMATS.get(name) or _format_of_model(name)
    replace_template(tokenizer, chosen.source)
    backend = tokenizer.backend
    if backend.bos_token is None:  # Many templates add it to a string.
        set_template_arguments(tokenizer, {"bos_token": ""})
    if backend.eos_token is None and "eos_token" in str(chosen.source):
        raise IsotronError(f"{_KEY}: {name} writes EOS, which the tokenizer lacks. Name another, such as chatml.")
    prompt = ""
    with suppress(BadRecordError):  # Each record will report why the template fails.
        prompt = Chat(tokenizer).prompt(Conversation([QUESTION]))
    add_markers(tokenizer, chosen.markers, prompt)
    added = backend.get_added_vocab()
    add_stop_ids(tokenizer, [added[marker] for marker in end_markers(tokenizer) if marker in added])


def _format_of_model(name: str) -> ChatFormat:
    """Read the template of a model's tokenizer. No weights are downloaded."""
    if not name.startswith(HUB_SCHEME) and not os.path.isdir(Path(name).expanduser()):  # noqa: PTH112
        raise IsotronError(
            f"{_KEY} is {name!r}, which is no file, folder or known format.{did_you_mean(name.lower(), FORMATS)}\n"
            f"Name a Jinja file, a model as a folder or {HUB_SCHEME}org/name, or one of {', '.join(FORMATS)}."
        )
    try:
        other = load_tokenizer(locate(name).path)
    except IsotronError as error:
        raise IsotronError(f"{_KEY}: cannot read the tokenizer of {name}. {first_line(error)}") from error
    if not other.backend.chat_template:
        raise IsotronError(f"{_KEY}: {name} has no chat template. Name a chat model, or one of {', '.join(FORMATS)}.")
    return ChatFormat.of(other)
