"""The base class of the tasks of `isotron predict`. A task turns a record into tokens, and those into a prediction."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from isotron.allocator import return_freed_memory
from isotron.commands.predict.journal import Prediction
from isotron.commands.predict.request import Request, flag_of, in_own_words
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import BadRecordError, Cell, Record, plain_name
from isotron.data.records.texts import columns_of
from isotron.data.records.trained_columns import TrainedColumns
from isotron.errors import IsotronError, first_few
from isotron.specs.base import ModelSpec
from isotron.training.runtime import Runtime

T = TypeVar("T")


class Window(NamedTuple):
    """Consecutive records that one replica predicts together. Its borders depend only on the input and the options."""

    start: int
    """The index of its first record in the whole input."""
    records: list[Record]


class Predictor(ABC, Generic[T]):
    """A subclass defines `prepare`, which needs no weights, and `run`."""

    task: ClassVar[str]
    doing: ClassVar[str]
    """The task's name in progress messages."""
    option_names: ClassVar[Collection[str]]
    rows_at_once = 256
    read_options: ReadOptions
    """Describes the columns that it may read."""

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        self.spec = spec
        self.options = request.options
        assert spec.source is not None
        self.trained = TrainedColumns.read(spec.source.path)
        self.require_only(self.option_names)

    @abstractmethod
    def prepare(self, record: Record, index: int) -> T:
        """Tokenize the record at `index` of the input, or raise an error if it can have no prediction."""

    @abstractmethod
    def run(self, runtime: Runtime, prepared: Sequence[T]) -> Iterable[Prediction]: ...

    def remarks(self, record: Record) -> Iterable[str]:
        """Tell the user how a record that `prepare` accepts is read."""
        return ()

    def predict(self, runtime: Runtime, window: Window) -> list[Prediction]:
        """Return a prediction or an error for each record, in order."""
        prepared: dict[int, T] = {}
        predictions: dict[int, Prediction] = {}
        for index, record in enumerate(window.records, window.start):
            try:
                prepared[index] = self.prepare(self.readable(record), index)
            except (BadRecordError, IsotronError) as problem:
                predictions[index] = {"error": reason_for(problem, record)}
        if prepared:
            predictions.update(zip(prepared, self.run(runtime, list(prepared.values())), strict=True))
        return_freed_memory()
        return [predictions[index] for index in sorted(predictions)]

    def readable(self, record: Record) -> Record:
        """Map and drop fields as training did, except those that an option names."""
        trained, options = self.trained, self.options
        if "prompt_template" in options:
            return record
        if trained.column_map and "text_key" not in options:
            record = replace(record, column_map={plain_name(name): own for name, own in trained.column_map.items()})
        named = {plain_name(name) for key in ("text_key", "text_pair_key") for name in columns_of(options.get(key))}
        ignored = [name for name in trained.ignored_fields or () if plain_name(name) not in named]
        return record.without(ignored) if ignored else record

    def require_only(self, names: Collection[str]) -> None:
        if unused := [flag_of(name) for name in self.options if name not in names]:
            raise IsotronError(f"This model's task is {self.task}, and it has no use for {first_few(unused)}.")


def reason_for(problem: Exception, record: Record) -> str:
    """Say why a record has no prediction, without its file and line."""
    return in_own_words(str(problem).removeprefix(f"{record.origin}: "))


def missing_column(record: Record, wanted: str, flag: str) -> BadRecordError:
    """Make the error for a record that lacks the `wanted` column, which `flag` can name."""
    problem = BadRecordError(f"it has no column {wanted}. It has: {column_list(record)}.")
    problem.advice = f"Name the column to use in {flag}."
    if all(isinstance(value, Cell) for value in record.fields.values()):
        problem.advice += " If the table has no header, name its columns in --column-names."
    return problem


def column_list(record: Record) -> str:
    return first_few([repr(name)[:60] for name in record.fields], 20) or "no columns"


def rounded(value: Any) -> Any:
    """Drop the digits of a number, or of a list of them, that fp32 does not have."""
    return list(map(rounded, value)) if isinstance(value, list) else float(f"{value:.7g}")


def marked(prediction: Prediction, is_truncated: bool) -> Prediction:
    return prediction | {"truncated": True} if is_truncated else prediction
