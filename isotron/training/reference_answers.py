"""The labels that generated answers are compared with, also where a sample's tokens hold only a part of one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from isotron.data.records.dataset import RecordDataset
from isotron.data.records.record import BadRecordError, BadRecords
from isotron.data.samples import Dataset, Sample
from isotron.data.text.piece import Piece
from isotron.data.text.tokenizer import Tokenizer


class ReferenceAnswers:
    def __init__(self, dataset: Dataset, tokenizer: Tokenizer) -> None:
        self.dataset = dataset
        self._tokenizer = tokenizer

    def whole(self, sample: Sample, decoded: str) -> str:
        """Return the record's own text for a label that was truncated or has unknown tokens, and else `decoded`."""
        backend = self._tokenizer.backend
        # Many byte-level tokenizers, which can spell anything, name their EOS as the unknown token.
        unknown = backend.unk_token if backend.unk_token_id != self._tokenizer.eos_id else None
        is_misspelt = unknown is not None and unknown in decoded
        if not is_misspelt and sample.origin not in self._truncated:
            return decoded
        # A chat may have been cut in one of its earlier answers.
        known = _squeezed(max(decoded.split(unknown), key=len) if is_misspelt else decoded).strip("\ufffd")
        answers = self._answers.get(sample.origin, [])
        return next((text for text in reversed(answers) if known in _squeezed(text)), decoded)

    @cached_property
    def _truncated(self) -> frozenset[str]:
        report = self.dataset.scan_report if isinstance(self.dataset, RecordDataset) else None
        return frozenset(report.truncated if report else ())

    @cached_property
    def _answers(self) -> dict[str, list[str]]:
        """Each record's answers, by its origin. The cache keeps only tokens, so the file is read again, once."""
        dataset = self.dataset
        if not isinstance(dataset, RecordDataset) or (source := dataset.table.source) is None:
            return {}
        encoder = dataset.encoder
        reading = encoder.context.reading
        answers = {}
        for record in source.records(BadRecords(), encoder.field_names, reading.encoding):
            with suppress(BadRecordError):  # The file has changed since the run began.
                sequences = encoder.sequences(record.without(reading.ignored_fields or ()))
                # A chat may have several sequences. A pair's rejected side is left out.
                if encoder.shares_prompt:
                    sequences = sequences[: [pieces[0].is_branch for pieces in sequences].index(False) + 1]
                answers[record.origin] = [text for pieces in sequences for text in _answers_in(pieces)]
        return answers


def _answers_in(pieces: Sequence[Piece]) -> Iterator[str]:
    for piece in pieces:
        if piece.spans:
            yield from (piece.text[start:stop] for start, stop in piece.spans)
        elif piece.supervised and piece.text:
            yield piece.text


def _squeezed(text: str) -> str:
    """Without case and white space, which a tokenizer may change."""
    return "".join(text.casefold().split())
