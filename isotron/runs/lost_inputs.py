"""Finds the files that a run began with, where they have moved, or where another run has pruned or replaced them."""

import glob
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from isotron.checkpoint.retention import list_checkpoints
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.paths import START, WEIGHTS_KEY, is_on_hub, paths_of, place_of, with_paths
from isotron.convert.source import Source, open_any
from isotron.convert.spares import kept_copies, run_of
from isotron.errors import IsotronError
from isotron.runs.earlier_run import EarlierRun, Input
from isotron.runs.identity import weights_entry
from isotron.runs.search import RunSearch
from isotron.runs.stored_run import model_dependent_values, read_chosen
from isotron.specs.found_inputs import FoundInputs

_FOR_A_NEW_RUN = "To train on the new weights instead, set another exp_manager.name or explicit_log_dir."


def find_inputs(job: Job, config: ModelConfig, needs_start: bool) -> FoundInputs:
    """Point `config` at the files of the run that `job` resumes, wherever its own paths no longer lead to them."""
    paths = paths_of(config)
    found = FoundInputs(config)
    if not any(_is_in_doubt(key, name) for key, names in paths.items() for name in names):
        return found
    run = RunSearch(job, config).continued_run()
    if run is None or not list_checkpoints(run.folder / "checkpoints"):
        return found
    if START in paths and paths[START] == paths.get("model.peft.restore_from_path"):
        del paths[START]  # The adapters bring their base.
    # Weights come first, since a tokenizer may be named by the same path.
    for key in sorted(paths, key=lambda key: not WEIGHTS_KEY.fullmatch(key)):
        for name, recorded in zip(paths[key], run.inputs[key], strict=True) if run.is_named(key, paths[key]) else ():
            if name in found.places or not _is_in_doubt(key, name):
                continue
            if not WEIGHTS_KEY.fullmatch(key):
                if place := next(filter(_exists, recorded.places), None):
                    found = _renamed(found, name, place, place, f"{name} is not there, so {place} is read for {key}.")
            elif run.identity.get(weights_entry(key)):
                found = _with_weights(found, run, key, name, recorded, needs_start)
    return found


def _with_weights(
    found: FoundInputs, run: EarlierRun, key: str, name: str, recorded: Input, needs_start: bool
) -> FoundInputs:
    fingerprint = run.identity[weights_entry(key)]
    if _has_fingerprint(name, fingerprint):
        return found
    is_replaced = _exists(name)
    state = "has other weights now" if is_replaced else "is no longer there"
    advice = f" {_FOR_A_NEW_RUN}" if is_replaced else ""
    is_needed = needs_start or key != START
    for place in dict.fromkeys([place_of(name), *recorded.places]):
        for stand_in in (place, *map(str, kept_copies(Path(place), fingerprint) if is_needed else ())):
            if _exists(stand_in) and _has_fingerprint(stand_in, fingerprint):
                note = f"{name} {state}. The run keeps the weights that it began with, which are in {stand_in}.{advice}"
                return replace(_renamed(found, name, stand_in, place, note), only_for=run.folder)
    if not is_needed and (checkpoint := _whole_checkpoint(run)):
        config = replace(_with_dropout_of(run, found.config), restore_from_path=checkpoint.name)
        note = f"{name} {state}. The run resumes from its own checkpoint, which has all that it needs.{advice}"
        start = {entry: run.identity[entry] for entry in (START, weights_entry(START))}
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
    """Tell whether a local path leads nowhere, or to weights that their run may have replaced."""
    if is_on_hub(key, name):
        return False
    return not _exists(name) or bool(WEIGHTS_KEY.fullmatch(key) and run_of(Path(place_of(name))))


def _exists(name: str) -> bool:
    """A name may also be a pattern, or the prefix of a corpus."""
    path = Path(place_of(name))
    with suppress(OSError):
        return path.exists() or Path(f"{path}.idx").exists() or any(glob.iglob(str(path), recursive=True))  # noqa: PTH207
    return False


def _has_fingerprint(name: str, fingerprint: str) -> bool:
    with suppress(IsotronError):
        return open_any(name, START).fingerprint == fingerprint
    return False


def _whole_checkpoint(run: EarlierRun) -> Source[Any] | None:
    for folder in list_checkpoints(run.folder / "checkpoints"):
        with suppress(IsotronError):  # A damaged checkpoint is reported on resuming.
            checkpoint = open_any(str(folder), START)
            if checkpoint.own_tensors:
                return checkpoint
    return None


def _with_dropout_of(run: EarlierRun, config: ModelConfig) -> ModelConfig:
    """A run may have taken its dropout from the config of its starting weights, which a checkpoint does not repeat."""
    chosen = (model_dependent_values(run.job.model) if run.job else {}) | read_chosen(run.folder)
    keys = [key for key in config.left_to_model if key.endswith("_dropout") and f"model.{key}" in chosen]
    left = tuple(key for key in config.left_to_model if key not in keys)
    return replace(config, **{key: chosen[f"model.{key}"] for key in keys}, left_to_model=left)
