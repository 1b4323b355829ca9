"""Finds the files that a run began with if they have moved, and keeps weights that another run may delete."""

import glob
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from isotron.checkpoint.retention import list_checkpoints
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.paths import START, WEIGHTS_KEY, is_on_hub, paths_of, real_path, with_paths
from isotron.convert.location import CONFIG_FILE
from isotron.convert.saved_model import Base, Description
from isotron.convert.source import ModelSource, open_any
from isotron.convert.spares import keep_spare, kept_copies, run_folder_of, spare_folder
from isotron.errors import IsotronError
from isotron.runs.identity import fingerprint_key
from isotron.runs.search import EarlierRun, Input, resumable_run
from isotron.runs.stored_run import INPUTS_FILE, model_dependent_values, read_chosen
from isotron.specs.found_inputs import FoundInputs

logger = logging.getLogger("isotron")


def find_inputs(job: Job, config: ModelConfig, needs_start: bool) -> FoundInputs:
    """Point `config` at the files of the run that `job` resumes, wherever its own paths no longer lead to them."""
    paths = paths_of(config)
    found = FoundInputs(config)
    if not any(_is_in_doubt(key, name) for key, names in paths.items() for name in names):
        return found
    if (run := resumable_run(job, config)) is None:
        return found
    if START in paths and paths[START] == paths.get("model.peft.restore_from_path"):
        del paths[START]  # The adapters bring their base.
    # Weights come first, since a tokenizer may be named by the same path.
    for key in sorted(paths, key=lambda key: not WEIGHTS_KEY.fullmatch(key)):
        if not run.has_paths(key, paths[key]):
            continue
        for name, recorded in zip(paths[key], run.inputs[key], strict=True):
            if name in found.places or not _is_in_doubt(key, name):
                continue
            if not WEIGHTS_KEY.fullmatch(key):
                if place := next(filter(_exists, [recorded.moved, recorded.original]), None):
                    found = _renamed(found, name, place, place, f"{name} is not there, so {place} is read for {key}.")
            elif run.identity.get(fingerprint_key(key)):
                found = _with_weights(found, run, key, name, recorded, needs_start)
    return found


def keep_spares(bases: Iterable[Base]) -> None:
    for base in bases:
        try:
            if spare := keep_spare(Path(base.path), base.fingerprint):
                logger.info(f"{base.path} is kept as {spare}, in case its own run continues and deletes it.")
        except OSError as error:
            logger.warning(
                f"{base.path} will be needed, and its run may delete or replace it. It cannot be kept as "
                f"{spare_folder(Path(base.path), base.fingerprint)}: {error.strerror or error}. "
                "To be safe, train on a copy of it."
            )


def unkept_bases(folder: Path) -> Iterator[Base]:
    """Find this run's weights that neighbouring adapters need, if the adapters' run recorded no inputs and no spare."""
    folder = Path(real_path(folder))
    for other in folder.parent.glob("*/"):
        with suppress(OSError, IsotronError):  # Anything may be next to a run.
            if (other / INPUTS_FILE).exists():
                continue
            for config in [*other.glob(f"model/{CONFIG_FILE}"), *other.glob(f"checkpoints/step-*/{CONFIG_FILE}")][:1]:
                for base in Description.read(config.parent).bases.values():
                    for place in map(real_path, base.places_from(config.parent)):
                        if run_folder_of(Path(place)) == folder and _has_fingerprint(place, base.fingerprint):
                            yield Base(place, base.fingerprint)


def _with_weights(
    found: FoundInputs, run: EarlierRun, key: str, name: str, recorded: Input, needs_start: bool
) -> FoundInputs:
    """Find the weights that the run had under `key`: in their old place, in a spare, or as its own checkpoint."""
    fingerprint = run.identity[fingerprint_key(key)]
    if _has_fingerprint(name, fingerprint):
        return found
    is_replaced = _exists(name)
    state = "has other weights now" if is_replaced else "is no longer there"
    advice = " To train on the new weights instead, set another exp_manager.name or explicit_log_dir." * is_replaced
    is_needed = needs_start or key != START
    for place in dict.fromkeys([real_path(name), recorded.moved, recorded.original]):
        for stand_in in (place, *map(str, kept_copies(Path(place), fingerprint) if is_needed else ())):
            if _exists(stand_in) and _has_fingerprint(stand_in, fingerprint):
                note = f"{name} {state}. The run keeps the weights that it began with, which are in {stand_in}.{advice}"
                return replace(_renamed(found, name, stand_in, place, note), only_for=run.folder)
    if not is_needed and (checkpoint := _whole_checkpoint(run)):
        config = replace(_with_dropout_of(run, found.config), restore_from_path=checkpoint.name)
        note = f"{name} {state}. The run resumes from its own checkpoint, which has all that it needs.{advice}"
        start = {entry: run.identity[entry] for entry in (START, fingerprint_key(START))}
        return FoundInputs(config, found.places, [*found.notes, note], run.folder, checkpoint, start)
    if is_replaced:
        return found  # The check on resuming says that the weights differ.
    raise IsotronError(
        f"The run in {run.folder} needs the weights that it began with, but {name} is no longer there. "
        f"Put them back, or name their new place in {key}."
    )


def _renamed(found: FoundInputs, name: str, stand_in: str, place: str, note: str) -> FoundInputs:
    config = with_paths(found.config, {name: stand_in})
    return replace(found, config=config, places={**found.places, name: place}, notes=[*found.notes, note])


def _is_in_doubt(key: str, name: str) -> bool:
    """Tell whether a local path is missing, or holds weights that their run may have replaced."""
    if is_on_hub(key, name):
        return False
    return not _exists(name) or bool(WEIGHTS_KEY.fullmatch(key) and run_folder_of(Path(real_path(name))))


def _exists(name: str) -> bool:
    """Tell whether a name leads to a file, a corpus with that prefix, or anything that it matches as a pattern."""
    path = Path(real_path(name))
    with suppress(OSError):
        return path.exists() or Path(f"{path}.idx").exists() or any(glob.iglob(str(path), recursive=True))  # noqa: PTH207
    return False


def _has_fingerprint(name: str, fingerprint: str) -> bool:
    with suppress(IsotronError):
        return open_any(name, START).fingerprint == fingerprint
    return False


def _whole_checkpoint(run: EarlierRun) -> ModelSource[Any] | None:
    for folder in list_checkpoints(run.folder / "checkpoints"):
        with suppress(IsotronError):  # A damaged checkpoint is reported on resuming.
            checkpoint = open_any(str(folder), START)
            if checkpoint.own_tensors:
                return checkpoint
    return None


def _with_dropout_of(run: EarlierRun, config: ModelConfig) -> ModelConfig:
    """Fill in the dropout that the run took from its starting weights' config, which a checkpoint does not have."""
    chosen = (model_dependent_values(run.job.model) if run.job else {}) | read_chosen(run.folder)
    keys = [key for key in config.left_to_model if key.endswith("_dropout") and f"model.{key}" in chosen]
    if "hidden_dropout" in keys and config.classifier_dropout is None and "model.classifier_dropout" in chosen:
        keys.append("classifier_dropout")
    left = tuple(key for key in config.left_to_model if key not in keys)
    return replace(config, **{key: chosen[f"model.{key}"] for key in keys}, left_to_model=left)
