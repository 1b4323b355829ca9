"""The error for mistakes that the user can fix, and helpers for writing safe, readable messages."""

import difflib
import heapq
import logging
import re
from collections.abc import Iterable, Sequence
from functools import cache

from isotron.redaction import redacted

_LONGEST_TYPO = 300
_MOST_COMPARED = 1000

# Control characters, Unicode's line separators, the marks that change the direction of text, and the lone surrogates
# that stand for undecodable bytes in a file's name.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# How torch's CUDA and CPU allocators, C++, cuBLAS, oneDNN and Python's threads report an allocation that failed.
_ALLOCATION_FAILURES = re.compile(
    "out of memory|allocate memory|size calculation overflowed|bad_alloc|CUBLAS_STATUS_ALLOC_FAILED"
    "|could not (create|execute) a primitive$|can't start new thread"
)


class IsotronError(Exception):
    """A problem with a config, a file or a run. The message names the cause and the fix."""

    def __str__(self) -> str:
        return safe_message(super().__str__())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return _ALLOCATION_FAILURES.search(str(error)) is not None
    return isinstance(error, MemoryError)


def printable(name: object) -> str:
    """Return `name` on one line, with its control characters escaped so that a terminal does not act on them."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], str(name))


def printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


def printable_text(text: str) -> str:
    """Escape the control characters of a model's answer, but keep its lines and tabs."""
    return "\t".join(map(printable_lines, text.replace("\r\n", "\n").split("\t")))


def printable_json(line: str) -> str:
    """Escape the control characters that `json.dumps` leaves in. The line still reads as the same values."""
    return _CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", line)


def safe_message(message: str) -> str:
    """Take secrets and control characters out of a message."""
    return printable_lines(redacted(message))


def _make_safe(record: logging.LogRecord) -> bool:
    record.msg, record.args = safe_message(record.getMessage()), None
    return True


logging.getLogger("isotron").addFilter(_make_safe)


@cache
def warn_once(message: str) -> None:
    """Log a warning only the first time, since one command may open the same model several times."""
    logging.getLogger("isotron").warning(message)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its class if it has no message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def raise_problems(heading: str, problems: Sequence[str]) -> None:
    """Report all of `problems` in one error, if there are any."""
    if problems:
        raise IsotronError("\n  ".join([f"{heading}:", *problems]))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest choice, or an empty string if none is close to `word`."""
    if len(word) > _LONGEST_TYPO:
        return ""
    matcher = difflib.SequenceMatcher(b=word)

    def shared_letters(choice: str) -> float:
        matcher.set_seq1(choice)
        return matcher.quick_ratio()

    # The full comparison takes quadratic time, so it runs only on the likeliest choices.
    nearest = difflib.get_close_matches(word, heapq.nlargest(_MOST_COMPARED, choices, shared_letters), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(items: Sequence[str], limit: int = 5) -> str:
    shown = ", ".join(items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"
