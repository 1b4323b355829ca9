"""Notes on records that are usable but that the user should know about. They are counted for each file."""

from typing import NamedTuple


class Note(NamedTuple):
    text: str
    """The text that follows a count of samples, as in "3 of 10 samples with an empty answer"."""
    is_warning: bool = True
    """False means that only `isotron check-data` shows the note."""
    advice: str = ""


SEVERAL_SEQUENCES = Note(
    "laid out as several sequences, because the chat template rewrites earlier turns", is_warning=False
)
TEXT_BESIDE_CALLS = Note(
    "with text beside a tool call, which the chat template has no place for",
    advice="The call is trained without it. To keep it, name another template in model.data.chat_template.",
)
TOOLS_NOT_SHOWN = Note(
    "with tools that the chat template does not show", advice="The model learns of them only from the system text."
)
SPECIAL_TOKEN = Note(
    "with a special token's name in a user's or tool's text",
    advice="It becomes that token, and can forge a turn, because model.data.special_tokens_as_text is false.",
)
SPECIAL_TOKEN_AS_TEXT = Note("with a special token's name that is kept as text", is_warning=False)
RENDERED_PROMPT = Note("with a prompt that is a rendered chat, whose markers are read as tokens", is_warning=False)
MARKED_QUESTION = Note("with a turn that is marked for training but is not the assistant's", advice="It has no loss.")
MARKED_OFF = Note("with a mark on something that is not to be trained on", is_warning=False)
WEIGHTED_TURNS = Note("with weights on their turns", advice="They scale the loss of those turns.")
NO_CLASS = Note("with a negative number in a ClassLabel, which is read as no label and masked")
UNKNOWN_IN_ANSWER = Note(
    "with characters in the answer that the model's vocabulary lacks",
    advice="They are trained as its unknown token, so it can never write them. Add them in model.tokenizer.add_tokens.",
)
EMPTY_ANSWER = Note("with an empty answer", is_warning=False)
QUOTES_KEPT = Note(
    "with a cell in quotes, which are kept as text", advice="If they are CSV's quotes, put the header in quotes too."
)
MORE_UNUSED = Note("with more unused fields than are listed", is_warning=False)
LIKE_THE_HEADER = Note("with the header's words for cells", advice="Such a row is used like any other.")


REPLACED_TEMPLATE = Note(
    "laid out with LLaVA's v1 template, because the tokenizer's own ends no answer",
    advice="Set model.data.conv_template to choose.",
)


def repeated_header(line: int) -> Note:
    return Note(f"next to line {line}, which repeats the header and is skipped")


def weighted(field: str) -> Note:
    advice = f"They scale the loss. If they are not meant to, set model.data.ignored_fields=[{field}]."
    return Note(f"with weights in the field {field!r}", advice=advice)


def unread_switch(field: str) -> Note:
    advice = (
        "Only 0 and 1 have a meaning there, and 0 excludes a record from the loss. "
        f"If the field is something else, set model.data.ignored_fields=[{field}]."
    )
    return Note(f"with an unused field: {field}", advice=advice)


def unread_argument(name: str) -> Note:
    return Note(f"with the template argument {name!r}, which the chat template never reads")


def unused(field: str, is_warning: bool = False) -> Note:
    advice = "Name it in model.data.ignored_fields if that is intended." if is_warning else ""
    return Note(f"with an unused field: {field}", is_warning, advice)
