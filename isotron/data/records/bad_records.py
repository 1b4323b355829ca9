"""Collects the errors in a file's records, and reports them as one."""

from collections.abc import Callable, Sequence
from itertools import islice

from isotron.data.records.record import BadRecordError, MissingFieldError, Record, SettingsError
from isotron.errors import IsotronError, printable

PROBLEMS_SHOWN = 5
_EXAMPLES_KEPT = 50


class _Shared:
    """The records of a file that lack the same field, or need the same setting."""

    def __init__(self, origin: str, problem: MissingFieldError | SettingsError) -> None:
        self._message = f"{origin}: {problem}"
        self._lead = "It is missing from" if isinstance(problem, MissingFieldError) else "The same goes for"
        self._origins: list[str] = []
        self._count = 0
        self.examples: list[Record] = []

    def add(self, origin: str, problem: object) -> None:
        self._count += 1
        self._origins[PROBLEMS_SHOWN:] = [origin]  # The first few, and the last.
        if isinstance(problem, MissingFieldError) and len(self.examples) < _EXAMPLES_KEPT:
            record = problem.record
            starts = {key: str(value)[:300] for key, value in islice(record.fields.items(), 200) if value is not None}
            self.examples.append(Record(origin, starts, column_map=record.column_map))

    def __str__(self) -> str:
        if self._count == 1:
            return self._message
        others = self._origins[1:]
        where = ", ".join(others) if self._count == len(self._origins) else f"from {others[0]} to {others[-1]}"
        return f"{self._message} {self._lead} {self._count - 1:,} more ({where})."


class BadRecords:
    """Collects the errors in a file's records, so that they are reported together."""

    def __init__(self, shown: int = PROBLEMS_SHOWN) -> None:
        self._shown = shown
        self._count = 0
        self._messages: list[str | _Shared] = []
        self._advice = ""
        self._shared: dict[str, _Shared] = {}
        self._advisers: list[Callable[[Sequence[Record]], str]] = []

    def advise_on_missing_fields(self, adviser: Callable[[Sequence[Record]], str]) -> None:
        """Have `adviser` add to the error if records lack a field. It gets the first few of them."""
        self._advisers.append(adviser)

    def add(self, origin: str, problem: object) -> None:
        cause = problem.name if isinstance(problem, MissingFieldError) else str(problem)
        if cause in self._shared:
            self._shared[cause].add(origin, problem)
            return
        self._count += 1
        if isinstance(problem, BadRecordError):
            self._advice = self._advice or problem.advice
        if self._count > self._shown:
            return
        if isinstance(problem, MissingFieldError | SettingsError):
            self._shared[cause] = shared = _Shared(origin, problem)
            shared.add(origin, problem)
            self._messages.append(shared)
        else:
            self._messages.append(f"{origin}: {problem}")

    def raise_any(self) -> None:
        if not self._count:
            return
        hidden = self._count - len(self._messages)
        rest = [f"... and {hidden:,} more bad records."] if hidden else []
        lacking = next((each for each in self._shared.values() if each.examples), None)
        first, *others = [adviser(lacking.examples) for adviser in self._advisers if lacking] or [""]
        raise IsotronError(
            "\n".join(filter(None, [*map(printable, self._messages), *rest, first or self._advice, *others]))
        )
