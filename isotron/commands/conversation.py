"""Holds the conversation of `isotron generate --chat` at a terminal, and streams the answers."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os.path import commonprefix

from isotron.commands.answering import Answer, warn_of_cuts
from isotron.errors import IsotronError, printable_text
from isotron.generation.sampling import streamed_to
from isotron.process_state import print_exactly
from isotron.progress import console

Messages = list[dict[str, str]]
_START_AGAIN = "/new"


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
    except KeyboardInterrupt:
        reply = Answer(question, screen.text)
    reply = replace(reply, text=reply.text.strip())
    print_exactly(reply.as_json() if as_json else "")
    warn_of_cuts([reply])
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
