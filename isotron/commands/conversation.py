"""`isotron generate --chat` at a terminal: the user and the model take turns, and an answer appears as it is made."""

import json
from collections.abc import Callable
from contextlib import suppress
from os.path import commonprefix

from isotron.errors import IsotronError, printable_lines
from isotron.models.generation import streamed_to
from isotron.progress import console

Messages = list[dict[str, str]]
_START_AGAIN = "/new"


def hold_conversation(answer: Callable[[Messages], str], as_json: bool) -> None:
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
            reply = _reply(answer, asked, as_json)
        except IsotronError as error:  # Such as a conversation that has outgrown the model's positions.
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


def _reply(answer: Callable[[Messages], str], messages: Messages, as_json: bool) -> str:
    screen = _Screen(is_silent=as_json)
    try:
        with streamed_to(screen.show):
            reply = answer(messages).strip()
    except KeyboardInterrupt:
        reply = screen.text
    if as_json:
        print(json.dumps({"prompt": messages[-1]["content"], "completion": reply}, ensure_ascii=False), end="")
    print(flush=True)
    return reply


class _Screen:
    def __init__(self, is_silent: bool) -> None:
        self._is_silent = is_silent
        self.text = ""

    def show(self, text: str) -> None:
        """`text` is the whole answer so far. A model's control characters are shown, and not obeyed."""
        text = text.strip()
        new = text[len(commonprefix([self.text, text])) :]  # noqa: RUF071
        self.text = text
        if not self._is_silent:
            print("\t".join(map(printable_lines, new.split("\t"))), end="", flush=True)
