"""A run that is already on disk: its settings, its identity, and where its input files were."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from isotron.checkpoint.retention import whole_manifests
from isotron.configs import migration
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.paths import TRAINED_KEY, paths_of, place_of
from isotron.convert.spares import spare_folder
from isotron.runs.identity import Identity, fingerprint_key, has_settings, training_settings
from isotron.runs.stored_run import (
    CONFIG_FILE,
    DEFAULT_ROOT,
    IDENTITY_FILE,
    INPUTS_FILE,
    JOB_FILE,
    read_record,
    stored_job,
)


class Input(NamedTuple):
    """A path in a run's config."""

    name: str
    moved: str
    """The file's place now, if it has moved together with the run."""
    original: str


class EarlierRun:
    """Reads each file on first use, since a search may look through thousands of runs.

    A hidden file may be missing. The config or the checkpoints then stand in for it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def job(self) -> Job | None:
        return stored_job(self.folder)

    @property
    def has_old_defaults(self) -> bool:
        return migration.has_old_defaults((self.folder / CONFIG_FILE).read_bytes())

    @cached_property
    def identity(self) -> Identity:
        stored = (manifest.identity for _, manifest in whole_manifests(self.folder / "checkpoints"))
        return read_record(self.folder / IDENTITY_FILE) or next(stored, {})

    @cached_property
    def inputs(self) -> dict[str, list[Input]]:
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            return self._inputs(**read_record(self.folder / INPUTS_FILE))
        if self.job is None:
            return {}
        manager = self.job.exp_manager  # The config's relative paths are read from the working directory.
        folder = manager.explicit_log_dir or Path(manager.exp_dir or DEFAULT_ROOT, self.folder.name)
        return self._inputs(**inputs_record(Path(folder), self.job.model, {}))

    def has_settings_of(self, job: Job, *, ignore_data: bool = False) -> bool:
        settings = read_record(self.folder / JOB_FILE) or (self.job and training_settings(self.job))
        return has_settings(job, settings, ignore_data=ignore_data) if settings else False

    def has_paths(self, key: str, names: list[str]) -> bool:
        """Tell whether `names` mean the files that the run had under `key`, whatever those hold now."""
        inputs = self.inputs.get(key, [])
        return len(names) == len(inputs) and all(self._is_input(key, *pair) for pair in zip(names, inputs, strict=True))

    def _is_input(self, key: str, name: str, recorded: Input) -> bool:
        place, original = Path(place_of(name)), Path(recorded.original)
        if name == recorded.name or place in (Path(recorded.moved), original):
            return True
        # The run that held the weights may have moved, and replaced them since. Its spare shows that it is that run.
        fingerprint = self.identity.get(fingerprint_key(key))
        if not fingerprint or place.name != original.name:
            return False
        return spare_folder(place, fingerprint).exists() and not spare_folder(original, fingerprint).exists()

    def _inputs(self, folder: str, paths: Mapping[str, list[tuple[str, str]]]) -> dict[str, list[Input]]:
        def moved(place: str) -> str:
            return place if "://" in place else place_of(self.folder / os.path.relpath(place, folder))

        return {key: [Input(name, moved(place), place) for name, place in each] for key, each in paths.items()}


def inputs_record(folder: Path, config: ModelConfig, places: Mapping[str, str]) -> dict[str, Any]:
    """Build the content of `INPUTS_FILE`. `places` has the names that lead somewhere other than they say."""
    paths = {
        key: [(name, places.get(name) or place_of(name)) for name in names]
        for key, names in paths_of(config).items()
        # Nothing has checked for credentials the URLs that training does not open.
        if TRAINED_KEY.fullmatch(key) or "://" not in str(names)
    }
    return {"folder": place_of(folder), "paths": paths}
