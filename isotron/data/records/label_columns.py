"""Reads a label that is spread over several columns, with one for each output of the head."""

from collections.abc import Sequence

from isotron.data.records.labels import ClassName, LabelIndex, as_floats, as_label, folded, yes_as_one
from isotron.data.records.notes import Note
from isotron.data.records.record import BadRecordError, Record, plain_name
from isotron.errors import IsotronError, first_few

_FLAGS = {**dict.fromkeys(("true", "t", "yes", "y", "x"), "1"), **dict.fromkeys(("false", "f", "no", "n"), "0")}
_GAPS_AS_ZEROS = Note(
    "with a gap in a label's column, which is read as 0 because the columns have no 0",
    advice="If a gap means that the label is unknown, write 0 where it does not apply.",
)


def column_values(record: Record, columns: Sequence[str]) -> list[str | None]:
    """Read each column's value as text, with 1 for yes, 0 for no, and None for a gap."""
    values = []
    for column in columns:
        value = as_label(record.require(column, "label_key"), f"the field {column!r}")
        if isinstance(value, list):
            raise BadRecordError(f"the field {column!r} is a list, but a label's own column holds one number.")
        if isinstance(value, ClassName):
            value = str(yes_as_one(value.number))
        values.append(value and _FLAGS.get(folded(value), value))
    return values


class LabelColumns:
    """Maps the columns that `label_key` lists to the outputs of a head, by name."""

    def __init__(
        self, columns: Sequence[str], key: str, labels: Sequence[str], configured: Sequence[str] | None
    ) -> None:
        """Match `columns` to `labels`. If their names differ, `configured` names the columns in their order."""
        self._columns = columns
        self._size = len(labels)
        outputs = {plain_name(label): output for output, label in enumerate(labels)}
        unknown = [column for column in columns if plain_name(column) not in outputs]
        if unknown and len(configured or ()) != len(columns):
            raise IsotronError(
                f"{key} names the column {unknown[0]!r}, but the model's labels are {first_few(labels, 10)}. "
                "Give the label of each column in model.labels, or replace the head with model.new_head=true."
            )
        self._outputs = [outputs[plain_name(name)] for name in (configured if unknown and configured else columns)]
        missing = [label for output, label in enumerate(labels) if output not in set(self._outputs)]
        advice = "What has no label is neither trained on nor scored."
        self._notes = [Note(f"with no column for {first_few(missing)}", advice=advice)] if missing else []

    def vector(
        self, record: Record, index: LabelIndex, is_regression: bool, gaps_are_zeros: bool
    ) -> list[float | None]:
        """Return a value for each output, with None for whatever has no label."""
        record.notes.update(self._notes)
        vector: list[float | None] = [None] * self._size
        for column, output, value in zip(
            self._columns, self._outputs, column_values(record, self._columns), strict=True
        ):
            if gaps_are_zeros and value in (None, "-", "-1"):
                record.notes.add(_GAPS_AS_ZEROS)
                vector[output] = 0.0
            elif (given := index.given(value, record)) is not None:
                vector[output] = _number(given, column, is_regression)
        return vector


def _number(value: str, column: str, is_regression: bool) -> float:
    numbers = as_floats([value])
    if numbers and (is_regression or 0 <= numbers[0] <= 1):
        return numbers[0]
    wanted = "a number" if is_regression else "yes or no, or a number from 0 to 1"
    problem = BadRecordError(f"the field {column!r} is {value[:40]!r}, but a label's own column holds {wanted}.")
    problem.advice = (
        "To predict other numbers, set model.problem_type=regression."
        if numbers
        else "For one column that holds the names of classes, write label_key without brackets."
    )
    raise problem
