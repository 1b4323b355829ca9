"""Warns about fully masked, truncated and dropped samples, and reports the notes on a dataset's records."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

from isotron.data.batching.global_batch import LazySample
from isotron.data.holdout import HELD_OUT
from isotron.data.records.dataset import RecordDataset
from isotron.data.records.weights import is_about_weights
from isotron.data.samples import Dataset
from isotron.errors import IsotronError, first_few

_PROBED_SAMPLES = 10_000
_ADVICE = "Raise max_seq_length, trim the prompt instead (truncation_field, with a template), or remove the rows."


class MaskMonitor:
    def __init__(self, on_empty_mask: str, warn: Callable[[str], None]) -> None:
        self._is_strict = on_empty_mask == "error"
        self._warn = warn
        self._masked_origins: dict[Dataset, dict[str, None]] = {}
        self._reported: dict[Dataset, int] = {}
        self._weighted_files: set[tuple[str, str]] = set()

    def review(self, dataset: Dataset) -> None:
        """Report the problems of a dataset that was scanned in full."""
        if (scan_report := dataset.scan_report) is None:
            return
        of_all = f"of {len(dataset):,} samples"
        limit = f"max_seq_length, {dataset.formatter.max_length:,}" if isinstance(dataset, RecordDataset) else ""
        if truncated := scan_report.truncated:
            self._warn(
                f"{dataset.name}: {len(truncated):,} {of_all} were truncated to {limit} ({first_few(truncated)})."
            )
        if dropped := scan_report.dropped:
            self._warn(
                f"{dataset.name}: {len(dropped):,} of {len(dataset) + len(dropped):,} records were dropped as "
                f"longer than {limit} ({first_few(dropped)})."
            )
        for note, origins in scan_report.notes.items():
            if is_about_weights(note):  # A file's weights are announced once, also if some of it is held out.
                if (key := (dataset.name.removesuffix(HELD_OUT), note.advice)) in self._weighted_files:
                    continue
                self._weighted_files.add(key)
            if note.is_warning:
                share = f"{dataset.name}: {len(origins):,} {of_all}"
                self._warn(f"{share} {note.text} ({first_few(origins)}). {note.advice}".strip())
        if scan_report.masked:
            count = sum(map(len, scan_report.masked.values()))
            self._report(f"{dataset.name}: {count:,} {of_all}", scan_report.masked)

    def require_supervision(self, samples: Iterable[LazySample], what: str, dataset: Dataset) -> None:
        """Raise an error if none of `samples` has a supervised token. `dataset` is one of their datasets."""
        scan_report = dataset.scan_report
        origins = []
        for sample in islice(samples, None if scan_report else _PROBED_SAMPLES):
            if not sample.is_masked:
                return
            origins.append(sample.origin)
        cause = f"{'; '.join(scan_report.masked)}. {_ADVICE}" if scan_report else f"{dataset.mask_cause}."
        raise IsotronError(f"Every sample of {what} has an all-zero loss mask ({first_few(origins)}): {cause}")

    def observe(self, dataset: Dataset, samples: Iterable[LazySample]) -> None:
        """Count the masked samples of an unscanned dataset. Report the first, and then each tenfold increase."""
        if dataset.scan_report is not None:
            return
        masked = self._masked_origins.setdefault(dataset, {})
        masked.update({sample.origin: None for sample in samples if sample.is_masked})
        if masked and len(masked) >= 10 * self._reported.get(dataset, 0):
            self._report_masked(dataset)

    def close(self) -> None:
        """Report the final counts, if they have grown since the last report."""
        for dataset, masked in self._masked_origins.items():
            if len(masked) > self._reported.get(dataset, 0):
                self._report_masked(dataset)

    def _report_masked(self, dataset: Dataset) -> None:
        origins = list(self._masked_origins[dataset])
        self._reported[dataset] = len(origins)
        self._report(f"{dataset.name}: so far {len(origins):,} samples", {dataset.mask_cause: origins})

    def _report(self, subject: str, origins_by_cause: Mapping[str, Sequence[str]]) -> None:
        causes = "; ".join(f"{cause} ({first_few(origins)})" for cause, origins in origins_by_cause.items())
        summary = f"{subject} have an all-zero loss mask: {causes}."
        if self._is_strict:
            raise IsotronError(f"{summary}\nFix them, or set model.data.on_empty_mask=warn to continue.")
        self._warn(f"{summary} None of their tokens adds to the loss.")
