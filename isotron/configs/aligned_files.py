"""The keys of NeMo's sequence-to-sequence fine-tuning, whose sources and targets are the lines of separate files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from isotron.configs.data import SPLITS, EvaluationFiles, Names, PromptData, Split, TrainingFiles
from isotron.configs.section import Count, Section


@dataclass(frozen=True, kw_only=True)
class Targets(Section):
    tgt_file_name: Names | None = None
    """A file of targets for each entry of `file_names`, which then has the sources. Each line is one text."""
    max_tgt_seq_length: Count | None = None


@dataclass(frozen=True, kw_only=True)
class _TrainingFiles(TrainingFiles, Targets):
    pass


@dataclass(frozen=True, kw_only=True)
class _EvaluationFiles(EvaluationFiles, Targets):
    pass


@dataclass(frozen=True, kw_only=True)
class SourceTargetData(PromptData):
    """The data of an encoder-decoder: records, or pairs of files whose lines are aligned."""

    train_ds: _TrainingFiles = _TrainingFiles()
    validation_ds: _EvaluationFiles = _EvaluationFiles()
    test_ds: _EvaluationFiles = _EvaluationFiles()

    def keys_naming(self, files: Mapping[Split, str], is_training: bool) -> dict[str, Any]:
        paired = [split for split in files if getattr(self, f"{split}_ds").tgt_file_name]
        return super().keys_naming(files, is_training) | {f"{split}_ds.tgt_file_name": None for split in paired}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for split in SPLITS:
            files = getattr(self, f"{split}_ds")
            key = f"model.data.{split}_ds"
            if files.tgt_file_name and len(files.tgt_file_name) != len(files.file_names or []):
                yield f"{key}.tgt_file_name needs one file for each of {key}.src_file_name."
            if files.max_seq_length and (files.max_tgt_seq_length or 0) > files.max_seq_length:
                yield f"{key}.max_tgt_seq_length is above the sources' limit, {files.max_seq_length}. Raise that too."
