"""Answers the prompts of `isotron generate` with any kind of model, all at once or as a conversation."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from typing import Any, TypeVar

from isotron.configs.generation import parse_generation
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.record import BadRecordError, Record, as_json
from isotron.data.records.trained_columns import TrainedColumns
from isotron.errors import IsotronError, first_few, printable_json, printable_text
from isotron.generation.sampling import FinishReason, Generation, streamed_to
from isotron.models.record_prompts import RecordPrompts, image_question, with_defaults
from isotron.process_state import print_exactly
from isotron.progress import console
from isotron.training.runtime import runtime_of

T = TypeVar("T")
Messages = list[dict[str, str]]

CUTS = {
    "length": "at the limit on new tokens. That is --max-length, or else as many as the model has positions for",
    "repetition": "because the model only repeated itself. With --max-length it goes on to that length",
}
EMPTY_ADVICE = "The model stopped before its first word. A --min-length, such as 2, makes it go on."
_START_AGAIN = "/new"


@dataclass(frozen=True)
class Answer:
    prompt: str
    text: str
    finish_reason: FinishReason = "stop"
    record: Record | None = None

    def as_json(self) -> str:
        row: dict[str, Any] = {"prompt": self.prompt, "completion": self.text}
        if self.finish_reason != "stop":
            row["cut"] = self.finish_reason
        if self.record:
            row["record"] = as_json(self.record.fields, "the record")
        return printable_json(json.dumps(row, ensure_ascii=False))

    @property
    def fault(self) -> str | None:
        """A phrase for a warning, saying that the answer is cut or empty, or None if it is neither."""
        if self.finish_reason != "stop":
            return f"cut {CUTS[self.finish_reason]}."
        return None if self.text.strip() else f"empty. {EMPTY_ADVICE}"


def warn_of_faults(answers: Sequence[Answer]) -> None:
    places: dict[str, list[str]] = defaultdict(list)
    for number, answer in enumerate(answers, start=1):
        if answer.fault:
            places[answer.fault].append(answer.record.origin if answer.record else f"prompt {number}")
    for fault, own in places.items():
        which = f"{len(own):,} of {len(answers):,} answers ({first_few(own)}) were" if answers[1:] else "The answer was"
        logging.getLogger("isotron").warning(f"{which} {fault}")


class Answerer:
    def __init__(
        self,
        model: Any,
        images: list[str],
        is_chat: bool,
        context: dict[str, Any],
        settings: dict[str, Any],
        prompt_template: str | None,
    ) -> None:
        """Check the options. `images` and `context` (tools and template arguments) are defaults for each prompt."""
        self._model = model
        self._runtime = runtime_of(model)
        self._kind = kind = self._runtime.spec.kind
        self.generates = kind != "bert"
        if (images and kind != "neva") or (is_chat and kind in ("bert", "t5")) or (settings and kind == "bert"):
            raise IsotronError(
                f"This is a {kind} model. --image is for NeVA, --chat for GPT, and BERT takes no options."
            )
        if prompt_template is not None and kind in ("bert", "neva"):
            raise IsotronError(f"This is a {kind} model. --prompt-template is for GPT and T5.")
        self._images = images
        self._is_chat = is_chat
        self._context = context
        self._settings = settings
        self._prompt_template = prompt_template

    def check(self) -> None:
        """Report a missing chat template or image before the user has typed anything."""
        self._generate([self._input("Hello")], self._settings | {"max_length": 0, "min_length": 0})

    def answer(self, prompts: Sequence[Any]) -> list[Answer]:
        """Answer prompts that are all texts, all lists of messages, or all records."""
        if isinstance(prompts[0], Record):
            answers = self._answer_records(list(map(self._filled, prompts)))
            return [replace(answer, record=record) for answer, record in zip(answers, prompts, strict=True)]
        source = self._runtime.spec.source
        if not self._is_chat and source and TrainedColumns.read(source.path).prompt_format == "chat":
            logging.getLogger("isotron").warning(
                "This model was trained on chats. To ask it in the same way, add --chat."
            )
        return self._generate([self._input(prompt) for prompt in prompts], self._settings)

    def _input(self, prompt: Any) -> Any:
        if self._kind == "neva":
            return {"prompt": prompt, "image": self._images, **self._context}
        return {"prompt": prompt, **self._context} if self._is_chat else prompt

    def _filled(self, record: Record) -> Record:
        images = {"image": self._images} if self._images and not record.has("images") else {}
        return with_defaults(record, self._context | images)

    def _answer_records(self, records: Sequence[Record]) -> list[Answer]:
        if self._kind == "bert":
            return self._generate(_convert_all(records, lambda record: record.text("text", "BERT")), {})
        if self._kind == "neva":
            return self._generate(_convert_all(records, image_question), self._settings)
        spec = self._runtime.spec
        prompts = _convert_all(records, RecordPrompts(spec, self._prompt_template, self._is_chat).prompt)
        generation = Generation(self._runtime.engine, spec.tokenizer, parse_generation(self._settings))
        results = generation.run(prompts)
        return list(map(Answer, (each.text for each in prompts), results["completions"], results["finish_reasons"]))

    def _generate(self, inputs: list[Any], settings: dict[str, Any]) -> list[Answer]:
        if self._kind == "bert":
            filled = self._model.fill_mask(inputs, top_k=1)
            return list(map(Answer, inputs, (" ".join(guesses[0]["token"] for guesses in masks) for masks in filled)))
        results = self._model.generate(inputs, settings)
        if self._kind == "neva":
            texts = [each["clean_response"] for each in results]
            reasons = [each["finish_reasons"][0] for each in results]
        else:
            texts = results["completions"]
            reasons = results["finish_reasons"]
        return list(map(Answer, map(_question, inputs), texts, reasons))


def _question(given: Any) -> str:
    """Return the text of a prompt, or of a chat's last turn."""
    if isinstance(given, dict):
        given = next(iter(given.values()))
    if isinstance(given, list):
        given = given[-1].get("content", given[-1].get("value"))
    return given


def _convert_all(records: Sequence[Record], convert: Callable[[Record], T]) -> list[T]:
    """Convert all records, and report the bad ones together before any is answered."""
    bad = BadRecords()
    converted = []
    for record in records:
        try:
            as_json(record.fields, "it")  # --json repeats the record.
            converted.append(convert(record))
        except BadRecordError as problem:
            bad.add(record.origin, problem)
    bad.raise_any()
    return converted


def hold_conversation(answer: Callable[[Messages], Answer], as_json: bool) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  With it, `input` has line editing and a history.
    console.print(f"{_START_AGAIN} starts again, Ctrl-C stops an answer, and Ctrl-D leaves.", style="dim")
    messages: Messages = []
    while (question := _next_question()) is not None:
        if question == _START_AGAIN:
            messages = []
            continue
        asked = [*messages, {"role": "user", "content": question}]
        try:
            reply = stream_answer(partial(answer, asked), question, as_json)
        except IsotronError as error:  # The conversation may have outgrown the model's positions.
            console.print(f"Error: {error}\nThat turn is forgotten. {_START_AGAIN} forgets the others too.")
        else:
            messages = [*asked, {"role": "assistant", "content": reply}]


def _next_question() -> str | None:
    try:
        while not (question := input(">>> ").strip()):
            pass
    except EOFError:
        console.print()
        return None
    return question


def stream_answer(answer: Callable[[], Answer], question: str = "", as_json: bool = False) -> str:
    """Print an answer token by token, and return it. Ctrl-C ends it early."""
    screen = _Screen(is_silent=as_json)
    try:
        with streamed_to(screen.show):
            reply = answer()
        finished = [reply]
    except KeyboardInterrupt:
        reply, finished = Answer(question, screen.text), []
    reply = replace(reply, text=reply.text.strip())
    print_exactly(reply.as_json() if as_json else "")
    warn_of_faults(finished)
    return reply.text


class _Screen:
    def __init__(self, is_silent: bool) -> None:
        self._is_silent = is_silent
        self.text = ""

    def show(self, text: str) -> None:
        """Print the new part of `text`, the whole answer so far, with its control characters escaped."""
        text = text.strip()
        new = text[len(commonprefix([self.text, text])) :]  # noqa: RUF071
        self.text = text
        if not self._is_silent:
            print_exactly(printable_text(new), end="")
