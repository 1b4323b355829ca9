"""Reports a record's unused fields. The more likely a field is to matter, the more severe the report."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, Literal

from isotron.data.records import notes
from isotron.data.records.formats import Formatted
from isotron.data.records.loss_marks import LOOKS_LIKE_A_MARK, SWITCHES, WEIGHT_FIELDS
from isotron.data.records.messages import CONVERSATION_FIELDS, SYSTEM_FIELDS, TOOL_FIELDS
from isotron.data.records.reading import COLUMN_MAP
from isotron.data.records.record import BadRecordError, Number, Record, plain_name
from isotron.data.text.chat.conversation import Conversation

_MASKS = {"labels", "completion_mask", "assistant_masks", "response_mask", "action_mask"}
_IMAGES = {"image", "images"}
_MEDIA = {*_IMAGES, "video", "videos", "audio", "audios", "rejected_images"}
_PROMPTS = {
    *(*SYSTEM_FIELDS, *CONVERSATION_FIELDS, *TOOL_FIELDS, "history"),
    *("prompt", "instruction", "input", "question", "query", "context"),
}
_OTHERS = {
    *("output", "completion", "response", "answer", "summary", "reasoning", "reasoning_content", "thinking"),
    *("chosen", "rejected", "rejected_response", "rejected_messages", "rejected_tools", "label", "kto_tag", "margin"),
    *("weight", "chat_template_kwargs", "documents"),
}
_MAX_FIELDS_LISTED = 100
_REMEDY = "To train without it, name it in model.data.ignored_fields."

_Severity = Literal["error", "warning", "listed"]


def review_unused(record: Record, sample_text: str, are_fields_chosen: bool) -> None:
    """Report unused fields. If `are_fields_chosen`, the user's template may have left some out on purpose."""
    for name in filter(record.has, record.unused_among(record.column_map)):
        advice = f"Check the name {name!r}, and that it goes with the record's other fields."
        record.notes.add(notes.Note(f"where {COLUMN_MAP}.{name} is set, but no such field is read", advice=advice))
    unused = (key for key in record.fields if key not in record.used and record.has(key))
    for number, key in enumerate(unused):
        severity = _severity(record, key, sample_text, are_fields_chosen)
        if severity == "error":
            raise BadRecordError(f"{_error_message(record, key)} {_REMEDY}")
        if plain_name(key) in SWITCHES and plain_name(key) not in WEIGHT_FIELDS:
            record.notes.add(notes.unread_switch(plain_name(key)))
        elif severity == "warning" or number < _MAX_FIELDS_LISTED:
            record.notes.add(notes.unused(key[:60], is_warning=severity == "warning"))
        else:
            record.notes.add(notes.MORE_UNUSED)


def _severity(record: Record, key: str, sample_text: str, are_fields_chosen: bool) -> _Severity:
    name = plain_name(key)
    if _is_mask(record, key):
        return "error"
    if LOOKS_LIKE_A_MARK.search(name):
        return "warning"
    if name not in _MEDIA | _PROMPTS | _OTHERS or (name not in _MEDIA and _is_repeated(record, key, sample_text)):
        return "listed"
    return "warning" if name in _OTHERS or are_fields_chosen else "error"


def _is_mask(record: Record, key: str) -> bool:
    """Tell whether a field is a per-turn or per-token mask, or a single mark that Isotron cannot interpret."""
    name = plain_name(key)
    value = record.fields[key]
    if name == "labels":  # This field holds a text's classes just as often.
        return isinstance(value, list) and "-100" in map(str, value)
    looks_like_one = name in _MASKS or bool(LOOKS_LIKE_A_MARK.search(name))
    return looks_like_one and (isinstance(value, list | bool) or str(value).lower().startswith(("[", "no")))


def refuse_images(formatted: Formatted) -> None:
    """Reject images among content parts, for text-only models. Image fields are reported as unused fields."""
    if isinstance(formatted, Conversation) and any(turn.images for turn in formatted.turns):
        raise BadRecordError("it has an image among its content parts, but only NeVA reads images.")


def _error_message(record: Record, key: str) -> str:
    name = plain_name(key)
    if _is_mask(record, key):
        return f"it has the mask {key!r}, which Isotron cannot honour. Mark turns or segments with train."
    if name in _MEDIA:
        return f"it has {key!r}, but {'only NeVA reads images' if name in _IMAGES else 'no recipe reads those'}."
    return f"this shape of record has no place for {key!r}. Write it into the messages, or set a prompt_template."


def _is_repeated(record: Record, key: str, sample_text: str) -> bool:
    """Tell whether a field repeats used text. Many public files have the question twice, or a chat and its parts."""
    value = record.fields[key]
    texts = list(_texts(value))
    if texts and _are_all_in(texts, sample_text):
        return True
    return isinstance(value, list) and any(value == record.fields[used] for used in record.used)


def _are_all_in(texts: list[str], sample_text: str) -> bool:
    """Tell whether all texts occur. Each search starts at the last match, so a long chat takes one pass."""
    start = 0
    for text in dict.fromkeys(map(str.strip, texts)):
        if (found := sample_text.find(text, start)) < 0 and (found := sample_text.find(text)) < 0:
            return False
        start = found
    return True


def _texts(value: Any) -> Iterator[str]:
    """Yield the texts in a value. Skip numbers, which any text may contain by chance."""
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key not in ("role", "from", "type")]
    if isinstance(value, list):
        yield from chain.from_iterable(map(_texts, value))
    elif isinstance(value, str) and not isinstance(value, Number):
        yield value
