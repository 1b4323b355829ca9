"""Fine-tuning samples: a prompt, and an answer that carries the loss."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

from isotron.configs.data import EvaluationFiles, FineTuningData, Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.records import Record, read_jsonl, require_file
from isotron.data.samples import Findings, Mixture, Sample, SampleSet, next_token_sample
from isotron.data.template import Encoded, Template
from isotron.errors import IsotronError

T = TypeVar("T")


def in_batches(items: Iterable[T], size: int = 1024) -> Iterator[list[T]]:
    """Tokenizers work in parallel on a list of texts."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


class PromptSet(SampleSet):
    def __init__(
        self, name: str, records: Iterable[Record], template: Template, context: DataContext, answer_only: bool
    ) -> None:
        self.name, self._answer_only = name, answer_only
        self._rows: list[tuple[str, Encoded]] = []
        for batch in in_batches(records):
            self._rows += zip((record.origin for record in batch), template.encode(batch), strict=True)
        if not self._rows:
            raise IsotronError(f"{name} has no records.")

        self.findings = Findings()
        for index, (origin, row) in enumerate(self._rows):
            context.require_in_vocabulary(0, row.ids.max(initial=0), origin)
            if row.truncated:
                self.findings.truncated.append(origin)
            if self.sample(index, None).is_masked:
                cause = "answer cut off by max_seq_length" if row.truncated else "nothing to predict"
                self.findings.masked.setdefault(cause, []).append(origin)

    def __len__(self) -> int:
        return len(self._rows)

    def sample(self, index: int, epoch: int | None) -> Sample:
        origin, row = self._rows[index]
        return next_token_sample(origin, row.ids, row.answer_start if self._answer_only else 0)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(bytes([self._answer_only]))
        for _, row in self._rows:
            digest.update(f"{len(row.ids)},{row.answer_start}".encode() + row.ids.tobytes())
        return digest.hexdigest()


def load_prompts(config: FineTuningData, split: Split, context: DataContext) -> Mixture:
    files, key = config.files(split), f"model.data.{split}_ds"
    limit = context.length_limit(files.max_seq_length, f"{key}.max_seq_length")
    template = Template(files, context.tokenizer, limit, key)

    sources: list[tuple[str, Iterable[Record]]] = []
    if config.is_built_in:
        if not set(template.field_names) <= {"input", "output"}:
            raise IsotronError(f"The built-in data has only input and output. Set {key}.file_names.")
        sources.append((f"built-in {split} data", builtin.records(split)))
    for name in files.file_names or []:
        path = Path(name).expanduser()
        require_file(path, f"{key}.file_names")
        sources.append((name, read_jsonl(path, template.field_names, f"{key}.prompt_template")))
    return Mixture(
        [PromptSet(name, records, template, context, config.answer_only_loss) for name, records in sources],
        names=files.names if isinstance(files, EvaluationFiles) else None,
        shuffle=config.train_ds.shuffle,
        drop_last=config.train_ds.drop_last,
    )
