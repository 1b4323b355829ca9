"""A whole run of `isotron predict`, in three passes over the input: check it, predict, and write the output.

No pass holds more than a few windows of records, so memory does not grow with the file.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import count, islice
from typing import Any

from isotron.commands.console import output
from isotron.commands.predict.inputs import Input
from isotron.commands.predict.journal import Journal
from isotron.commands.predict.outputs import Row, is_csv, require_output, write_rows
from isotron.commands.predict.predictor import Predictor, Window, reason_for
from isotron.commands.predict.replicas import choose_devices, predicted
from isotron.commands.predict.request import Request, in_own_words
from isotron.commands.predict.tally import Tally
from isotron.commands.predict.tasks import open_predictor
from isotron.convert.stored import ModelSource
from isotron.data.chunking import in_batches
from isotron.data.records.limits import MAX_FIELDS
from isotron.data.records.record import BadRecordError, Record, plain_name
from isotron.errors import IsotronError
from isotron.progress import overall_progress_of

logger = logging.getLogger("isotron")

_CHARACTERS_AT_ONCE = 2**20
_EXTRAS = ("probability", "probabilities", "entities", "rejected", "truncated", "cut", "error")
"""The values that may go with a prediction, in the order of their columns."""


@dataclass(frozen=True)
class _Survey:
    num_rows: int
    columns: list[str]
    """The names of all fields, in the order in which they first appear."""


def predict(request: Request) -> None:
    devices = choose_devices(request.device, request.devices)
    journal = Journal(request.output)
    with journal.held():
        require_output(request.output, [], request.overwrite)  # Another command may have just finished it.
        predictor = open_predictor(request)
        names = partial(predictor.trained.names_without_header, encoding=request.encoding, needs_labels=False)
        source = Input(request, predictor.read_options, names)
        survey = _survey(source, is_csv(request.output))
        _require_a_usable_record(source, predictor)
        key = _free_name(request.prediction_key, survey.columns)
        if request.restart:
            journal.discard()
        journal.resume(_identity(request, predictor, source))
        if journal.num_rows:
            logger.info(f"Resuming after {journal.num_rows:,} of {survey.num_rows:,} rows.")
        try:
            _predict_the_rest(request, predictor, source, journal, survey.num_rows, devices)
            _write(request, source, journal, survey.columns, key)
        except BaseException:
            if journal.num_rows:
                done = f"{journal.num_rows:,} of {survey.num_rows:,} rows are done, and kept in {journal.folder}"
                logger.info(f"{request.output} is not written yet. {done}. Run the same command again to resume.")
            raise
        journal.discard()


def _survey(source: Input, needs_all_columns: bool) -> _Survey:
    """Read the whole input, so that a row that cannot be read is reported before any work is done."""
    num_rows = 0
    columns: dict[str, None] = {}
    for record in source.records():
        num_rows += 1
        if len(columns) <= MAX_FIELDS:
            columns |= dict.fromkeys(record.fields)
        elif needs_all_columns:
            raise IsotronError(f"{source.name} has more than {MAX_FIELDS:,} different fields. Write JSONL, not CSV.")
    if not num_rows:
        raise IsotronError(f"{source.name} has no records.")
    return _Survey(num_rows, list(columns))


def _require_a_usable_record(source: Input, predictor: Predictor[Any]) -> None:
    """Say how the first usable record is read. If there is none, report the first one's problem."""
    first = None
    for record in map(predictor.readable, source.records()):
        try:
            predictor.prepare(record, 0)
        except (BadRecordError, IsotronError) as problem:
            advice = in_own_words(getattr(problem, "advice", ""))
            first = first or f"{record.origin}: {reason_for(problem, record)}\n{advice}".strip()
        else:
            for remark in predictor.remarks(record):
                logger.info(remark)
            return
    raise IsotronError(f"No row of {source.name} can get a prediction.\n{first}")


def _free_name(wanted: str, columns: Collection[str]) -> str:
    """Name the prediction's column so that neither it nor one that goes with it replaces a column of the input."""
    taken = set(map(plain_name, columns))
    names = (wanted if number == 1 else f"{wanted}_{number}" for number in count(1))
    name = next(name for name in names if taken.isdisjoint(map(plain_name, _column_names(name).values())))
    if name != wanted:
        logger.info(f"The input keeps its own {wanted!r} columns, so the new predictions are in {name!r}.")
    return name


def _column_names(key: str) -> dict[str, str]:
    return {"prediction": key} | {name: f"{key}_{name}" for name in _EXTRAS}


def _identity(request: Request, predictor: Predictor[Any], source: Input) -> dict[str, Any]:
    """Collect all that the predictions depend on. The devices are left out, so a run may resume on others."""
    spec = predictor.spec
    assert spec.source is not None
    described = [repr(spec.architecture), repr(spec.source.lora), repr(predictor.trained), spec.source.stop_ids]
    return {
        "the model": [_fingerprints(spec.source), spec.tokenizer.fingerprint(), *described],
        "the input": source.content(),
        "Isotron's version": version("isotron"),
        "--task": predictor.task,
        **request.settings(),
    }


def _fingerprints(model: ModelSource[Any]) -> list[Any]:
    return [model.fingerprint, *map(_fingerprints, model.bases.values())]


def _predict_the_rest(
    request: Request, predictor: Predictor[Any], source: Input, journal: Journal, num_rows: int, devices: list[str]
) -> None:
    left = num_rows - journal.num_rows
    if not left:
        return
    devices = devices[: -(-left // predictor.rows_at_once)]  # A small file has no work for the others.
    description = f"{predictor.doing} {num_rows:,} row{'s' * (num_rows > 1)}"
    place = f"{len(devices)} processes" if devices[0] == "cpu" else f"{len(devices)} GPUs"
    logger.info(f"{description} of {source.name} on {place if devices[1:] else devices[0].replace('cpu', 'the CPU')}.")
    windows = _windows(source, journal.num_rows, predictor.rows_at_once)
    with (
        overall_progress_of(description, num_rows) as report,
        closing(predicted(predictor, request, devices, windows)) as results,
    ):
        report(journal.num_rows)
        for predictions in results:
            source.require_unchanged()
            journal.append(predictions)
            report(journal.num_rows)


def _windows(source: Input, start: int, size: int) -> Iterator[Window]:
    """Cut the records from `start` into windows. A resumed run starts at a border, and so gets the same windows."""
    for records in in_batches(islice(source.records(), start, None), size, _size, _CHARACTERS_AT_ONCE):
        yield Window(start, records)
        start += len(records)


def _size(record: Record) -> int:
    return sum(len(value if isinstance(value, str) else repr(value)) for value in record.fields.values())


def _write(request: Request, source: Input, journal: Journal, columns: list[str], key: str) -> None:
    """Join each record with its prediction, and say what went wrong on the way."""
    names = _column_names(key)
    if is_csv(request.output):
        present = {"prediction"}.union(*{frozenset(prediction) for prediction in journal.predictions()})
        columns = [*columns, *(column for name, column in names.items() if name in present)]
    tally = Tally()

    def rows() -> Iterator[Row]:
        with overall_progress_of("Writing", journal.num_rows) as report:
            for done, (record, prediction) in enumerate(zip(source.records(), journal.predictions(), strict=True)):
                tally.add(record.origin, prediction)
                yield {**record.fields, key: None, **{names[name]: value for name, value in prediction.items()}}
                if done % 1024 == 0:
                    report(done)

    require_output(request.output, [], request.overwrite)  # It may have been made in the meantime.
    write_rows(request.output, rows(), columns)
    output.print(f"Wrote {journal.num_rows:,} row{'s' * (journal.num_rows > 1)} to {request.output}")
    for warning in tally.warnings(journal.num_rows, names):
        logger.warning(warning)
