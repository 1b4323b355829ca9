"""The error raised for a mistake that the user can fix."""

import difflib
from collections.abc import Iterable, Sequence


class IsotronError(Exception):
    """A problem with a config, a file or a run. The message names the cause and the fix."""


def raise_problems(heading: str, problems: Sequence[str]) -> None:
    """Report all of `problems` in one error, if there are any."""
    if problems:
        raise IsotronError("\n  ".join([f"{heading}:", *problems]))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close to `word`."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_few(items: Sequence[str], limit: int = 5) -> str:
    shown = ", ".join(items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"
