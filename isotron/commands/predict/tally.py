"""Counts the rows that deserve a second look, for the warnings at the end of `isotron predict`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from isotron.commands.answering import CUTS, EMPTY_ADVICE
from isotron.commands.predict.journal import Prediction
from isotron.data.records.bad_records import PROBLEMS_SHOWN


class Tally:
    """Counts errors, truncated texts, and cut or empty answers, and remembers the first few of each."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)

    def add(self, origin: str, prediction: Prediction) -> None:
        for kind in _faults(prediction):
            self._counts[kind] += 1
            if self._counts[kind] <= PROBLEMS_SHOWN:
                self._examples[kind].append(f"{origin}: {prediction['error']}" if kind == "error" else origin)

    def warnings(self, total: int, columns: Mapping[str, str]) -> Iterator[str]:
        shares = {kind: f"{count:,} of {total:,}" for kind, count in self._counts.items()}
        examples = self._examples
        if share := shares.get("truncated"):
            yield (
                f"{share} rows were truncated to the length limit, first at {examples['truncated'][0]}. "
                f"{columns['truncated']!r} marks them."
            )
        for reason, cause in CUTS.items():
            if share := shares.get(reason):
                yield f"{share} answers were cut {cause}. {columns['cut']!r} marks them."
        if share := shares.get("empty"):
            yield f"{share} answers are empty, first at {examples['empty'][0]}. {EMPTY_ADVICE}"
        if share := shares.get("error"):
            yield "\n  ".join(
                [f"{share} rows have no prediction, and {columns['error']!r} says why:", *examples["error"]]
            )


def _faults(prediction: Prediction) -> Iterator[str]:
    yield from prediction.keys() & {"error", "truncated"}
    if "cut" in prediction:
        yield prediction["cut"]
    elif isinstance(answer := prediction.get("prediction"), str) and not answer.strip():
        yield "empty"
