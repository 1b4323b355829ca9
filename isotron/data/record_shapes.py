"""Lays a record out as a prompt and an answer: by the user's template or, without one, by its fields."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from isotron.configs.data import Formatting
from isotron.data.encoding import Piece
from isotron.data.messages import Message, as_turns, is_conversation, read_conversation, read_messages
from isotron.data.records import BadRecordError, Record, as_text, plain_name
from isotron.data.template import Template
from isotron.errors import IsotronError

Shape = list[Piece] | list[Message]
"""Pieces of which the last is the answer, or a conversation."""

_TASK = "Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n"
_ALPACA = f"Below is an instruction that describes a task. {_TASK}### Response:\n{{output}}"
_ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    f"{_TASK}### Input:\n{{input}}\n\n### Response:\n{{output}}"
)
_INPUT_OUTPUT = "{input} {output}"
_COMPLETION_FIELDS = ("prompt", "completion", "chosen", "rejected")
_TEXT_FIELDS = ("instruction", "input", "output", *_COMPLETION_FIELDS)
_OTHER_PROMPTS = ("question", "instruction", "input", "conversations")


class RecordShapes:
    def __init__(self, formatting: Formatting, key: str, expects_chats: bool = False) -> None:
        self._trimmed, self._key = formatting.truncation_field, f"{key}.prompt_template"
        self._goes_by_fields, self._expects_chats = formatting.prompt_template is None, expects_chats
        text = _INPUT_OUTPUT if formatting.prompt_template is None else formatting.prompt_template
        self._template = template = Template(text, self._key, self._is_trimmed)
        if template.label is None or formatting.label_key not in (None, template.label):
            raise IsotronError(
                f"{self._key} is {text!r}, but must end with the label's "
                f"placeholder, {{{formatting.label_key or 'output'}}}. {key}.label_key names the label."
            )
        self._alpaca = [Template(text, "Alpaca's form", self._is_trimmed) for text in (_ALPACA, _ALPACA_WITH_INPUT)]
        texts = _TEXT_FIELDS if self._goes_by_fields else template.field_names
        self.field_names: Sequence[str] = [*texts, "messages", "conversations"]
        if unknown := sorted(self._trimmed_names() - {"auto", *map(plain_name, texts)}):
            raise IsotronError(f"{key}.truncation_field names {unknown[0]!r}, but the fields are {', '.join(texts)}.")

    def single(self, record: Record) -> Shape:
        if (self._goes_by_fields or self._expects_chats) and is_conversation(record):
            return read_conversation(record)
        if not self._goes_by_fields:
            return self._template.fill(record)
        if record.get("instruction") is not None and record.get("output") is not None:
            self._refuse(record, ("system", "history"), "Alpaca's form")
            first, *rest = self._alpaca[bool(record.get("input"))].fill(record)
            return [first, *(piece._replace(continues=True) for piece in rest)]
        if record.get("output") is None and record.get("completion") is not None:
            self._refuse(record, ("system", "tools"), "a prompt with its completion")
            prompt = record.require("prompt", "a completion")
            return self._completion(as_turns(prompt), as_turns(record.get("completion")), "completion")
        if record.get("output") is None and record.get("chosen") is not None:
            raise BadRecordError("it is a preference pair, but this recipe needs a prompt and one completion.")
        return self._template.fill(record)

    def pair(self, record: Record) -> list[Shape]:
        """Without a `prompt`, it is what the two have in common at their start."""
        if not self._goes_by_fields:
            if self._template.label != "chosen":
                raise IsotronError(
                    f"For pairs, {self._key} must end with {{chosen}}. The rejected one takes its place too."
                )
            return [self._template.fill(record, label=side) for side in ("chosen", "rejected")]
        sides = {side: as_turns(record.require(side, "a preference pair")) for side in ("chosen", "rejected")}
        prompt, (chosen, rejected) = as_turns(record.get("prompt")), sides.values()
        self._refuse(record, ("system", "tools", *(_OTHER_PROMPTS if prompt is None else ())), "a preference pair")
        if isinstance(chosen, list) and isinstance(rejected, list):
            shared = [
                turn
                for turn, _ in takewhile(lambda two: two[0] == two[1], zip(chosen[:-1], rejected[:-1], strict=False))
            ]
            if shared and not (isinstance(prompt, list) and prompt != shared[: len(prompt)]):  # They repeat the prompt.
                prompt, sides = shared, {side: turns[len(shared) :] for side, turns in sides.items()}
        elif prompt is None:
            texts = {side: as_text(value, f"the field {side!r}") for side, value in sides.items()}
            prompt = commonprefix([text[:-1] for text in texts.values()])  # noqa: RUF071
            prompt = prompt[: max(prompt.rfind(" "), prompt.rfind("\n"), 0)] or prompt  # Not inside a word.
            sides = {side: text[len(prompt) :] for side, text in texts.items()}
        if not prompt and record.get("prompt") is None:
            raise BadRecordError(f"it has no field 'prompt', and its two sides start differently. Set {self._key}.")
        return [self._completion(prompt, completion, side) for side, completion in sides.items()]

    def _completion(self, prompt: Any, completion: Any, name: str) -> Shape:
        """As in TRL: text is joined as it is, and of a conversation only the completion is supervised."""
        if not isinstance(prompt, list) and not isinstance(completion, list):
            if (named := self._trimmed_names()) and not named & {"auto", *_COMPLETION_FIELDS}:
                raise BadRecordError(f"truncation_field is {self._trimmed!r}, but it has a prompt and a {name}.")
            prompt, completion = as_text(prompt, "the field 'prompt'"), as_text(completion, f"the field {name!r}")
            return [
                Piece(prompt, trimmable=self._is_trimmed("prompt", False)),
                Piece(completion, supervised=True, trimmable=self._is_trimmed(name, True), continues=bool(prompt)),
            ]
        context = [] if prompt is None else _as_messages(prompt, "user", "prompt")
        return [*({**turn, "supervised": False} for turn in context), *_as_messages(completion, "assistant", name)]

    def _refuse(self, record: Record, names: Sequence[str], shape: str) -> None:
        if present := [name for name in names if record.get(name)]:
            raise BadRecordError(f"{shape} has no place for {present[0]!r}. Set {self._key}, or use messages.")

    def _is_trimmed(self, name: str, is_label: bool) -> bool:
        return not is_label if self._trimmed == "auto" else plain_name(name) in self._trimmed_names()

    def _trimmed_names(self) -> set[str]:
        return set(map(plain_name, self._trimmed.split(","))) if self._trimmed else set()


def _as_messages(value: Any, role: str, name: str) -> list[Message]:
    turns: list[Mapping[str, Any]] = value if isinstance(value, list) else [{"role": role, "content": value}]
    return read_messages(turns, name)
