"""Checks the local files that a job names, so that a typo is reported before the slow import of torch."""

from collections.abc import Sequence
from pathlib import Path

from isotron.configs.data import SPLITS
from isotron.configs.job import Job
from isotron.configs.paths import WEIGHTS_KEY, is_on_hub, paths_of
from isotron.convert.location import require_local_model
from isotron.data.corpus.indexed import corpus_files
from isotron.data.corpus.text_files import is_indexed, require_text
from isotron.data.records.readers.sources import matching_names, require_local_records
from isotron.data.records.record import require_file
from isotron.errors import IsotronError
from isotron.runs.search import resumable_run


def require_files(job: Job, command: str) -> None:
    """Report every wrong name among the files that `command` reads, in the words that opening them would give."""
    paths = paths_of(job.model)
    problems = []
    for key, names in paths.items():
        for name in names:
            try:
                _check(key, name, _splits_read(job, command))
            except IsotronError as error:
                problems.append((name, str(error)))
    if problems and command == "train" and (run := resumable_run(job, job.model)):
        # A run knows where its own files have moved to, and may no longer need its starting weights.
        known = {name for key, names in paths.items() if run.has_paths(key, names) for name in names}
        problems = [(name, message) for name, message in problems if name not in known]
    record_names = {name for key, names in paths.items() if key.endswith("file_names") for name in names}
    if command == "check-data" and {name for name, _ in problems} < record_names:
        return  # The command reports on the other record files first, and then lists these problems itself.
    if problems:
        raise IsotronError("\n".join(dict.fromkeys(message for _, message in problems)))


def _splits_read(job: Job, command: str) -> Sequence[str]:
    if command == "check-data":
        return SPLITS
    if command == "validate":
        return [job.split]
    return ["train", "validation"] if job.trainer.limit_val_batches and command != "verify" else ["train"]


def _check(key: str, name: str, splits: Sequence[str]) -> None:
    is_read = next((split for split in SPLITS if split in key), "train") in splits
    if is_on_hub(key, name):
        return
    if WEIGHTS_KEY.fullmatch(key):
        require_local_model(name, key)
    elif key.endswith(("tokenizer.model", "vocab_file", "merge_file")) or ("tgt_file_name" in key and is_read):
        require_file(Path(name).expanduser(), key)
    elif key.endswith("data_prefix") or ("data_prefix" in key and is_read):
        (corpus_files if is_indexed(name) else require_text)(name, "model.data.data_prefix")
    elif key.endswith(("file_names", "data_path")) and is_read:
        for each in matching_names(name, key) if key.endswith("file_names") else [name]:
            require_local_records(each, key)
