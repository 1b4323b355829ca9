"""Tells the user about samples that carry no loss, and about truncated ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

from isotron.data.samples import Sample, SampleSet
from isotron.errors import IsotronError, first_few

_PROBED_SAMPLES = 10_000
_ADVICE = "Raise max_seq_length, trim the prompt instead (truncation_field, with a template), or remove the rows."


class MaskMonitor:
    def __init__(self, on_empty_mask: str, warn: Callable[[str], None]) -> None:
        self._is_strict, self._warn = on_empty_mask == "error", warn
        self._met: dict[SampleSet, dict[str, None]] = {}
        self._reported: dict[SampleSet, int] = {}

    def review(self, sample_set: SampleSet) -> None:
        """Sum up a set that was scanned in full."""
        if (findings := sample_set.findings) is None:
            return
        of_all = f"of {len(sample_set):,} samples"
        if truncated := findings.truncated:
            self._warn(
                f"{sample_set.name}: {len(truncated):,} {of_all} were truncated to max_seq_length "
                f"({first_few(truncated)})."
            )
        if dropped := findings.dropped:
            self._warn(
                f"{sample_set.name}: {len(dropped):,} of {len(sample_set) + len(dropped):,} records were dropped as "
                f"longer than max_seq_length ({first_few(dropped)})."
            )
        if findings.masked:
            count = sum(map(len, findings.masked.values()))
            self._report(f"{sample_set.name}: {count:,} {of_all}", findings.masked)

    def require_supervision(self, samples: Iterable[Sample], what: str, sample_set: SampleSet) -> None:
        """Stop if none of `samples` has a supervised token. `sample_set` is one that they come from."""
        findings = sample_set.findings
        origins = []
        for sample in islice(samples, None if findings else _PROBED_SAMPLES):
            if not sample.is_masked:
                return
            origins.append(sample.origin)
        cause = f"{'; '.join(findings.masked)}. {_ADVICE}" if findings else f"{sample_set.mask_cause}."
        raise IsotronError(f"Every sample of {what} has an all-zero loss mask ({first_few(origins)}): {cause}")

    def observe(self, sample_set: SampleSet, samples: Iterable[Sample]) -> None:
        """Count the masked samples of a set that was not scanned. Reports the first, then every tenfold."""
        if sample_set.findings is not None:
            return
        met = self._met.setdefault(sample_set, {})
        met.update({sample.origin: None for sample in samples if sample.is_masked})
        if met and len(met) >= 10 * self._reported.get(sample_set, 0):
            self._report_met(sample_set)

    def close(self) -> None:
        """Give the final counts, where they have grown since the last report."""
        for sample_set, met in self._met.items():
            if len(met) > self._reported.get(sample_set, 0):
                self._report_met(sample_set)

    def _report_met(self, sample_set: SampleSet) -> None:
        origins = list(self._met[sample_set])
        self._reported[sample_set] = len(origins)
        self._report(f"{sample_set.name}: so far {len(origins):,} samples", {sample_set.mask_cause: origins})

    def _report(self, subject: str, origins_by_cause: Mapping[str, Sequence[str]]) -> None:
        causes = "; ".join(f"{cause} ({first_few(origins)})" for cause, origins in origins_by_cause.items())
        summary = f"{subject} have an all-zero loss mask: {causes}."
        if self._is_strict:
            raise IsotronError(f"{summary}\nMend them, or set model.data.on_empty_mask=warn to go on.")
        self._warn(f"{summary} None of their tokens adds to the loss.")
