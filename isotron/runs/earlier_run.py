"""What a run folder says of the run in it: its settings, the content that it trains on, and where its files were."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from isotron.atomic import written_aside
from isotron.checkpoint.retention import list_checkpoints
from isotron.configs.files import read_json_value
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.paths import TRAINED_KEY, paths_of, place_of
from isotron.convert.checkpoint.manifest import DamagedCheckpointError, Manifest
from isotron.convert.spares import spare_folder
from isotron.runs.identity import Identity, defaults_id, training_id, weights_entry
from isotron.runs.stored_run import DEFAULT_ROOT, stored_job

TRAINING_ID_FILE = ".training"
"""It saves parsing the config of each other run in the same root."""
IDENTITY_FILE = ".identity"
"""The identity with which the run was last started. Its checkpoints may be from before a change that was allowed."""
INPUTS_FILE = ".inputs"
"""Where the run was when it was last started, and where each path in its config led."""


@dataclass(frozen=True)
class Input:
    """A path in a run's config."""

    name: str
    places: list[str]
    """Where it is if it has moved together with the run, and where it was."""


class EarlierRun:
    """Each of its files is read on first use, since there may be thousands of runs to look through."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def job(self) -> Job | None:
        return stored_job(self.folder)

    @cached_property
    def identity(self) -> Identity:
        """Isotron 0.1 stored it only in the checkpoints."""
        if identity := latest_identity(self.folder):
            return identity
        for checkpoint in list_checkpoints(self.folder / "checkpoints"):
            with suppress(DamagedCheckpointError):
                return Manifest.read(checkpoint).identity
        return {}

    @cached_property
    def inputs(self) -> dict[str, list[Input]]:
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            return self._inputs(**read_json_value(self.folder / INPUTS_FILE))
        if self.job is None:
            return {}
        manager = self.job.exp_manager  # Isotron 0.1 left only the config, which is read from the working directory.
        folder = manager.explicit_log_dir or Path(manager.exp_dir or DEFAULT_ROOT, self.folder.name)
        return self._inputs(place_of(folder), _places(self.job.model, {}))

    def has_marker(self, marker: str) -> bool | None:
        """Compare the run's `training_marker`. One that was written under other defaults says nothing."""
        with suppress(OSError):
            own = (self.folder / TRAINING_ID_FILE).read_text("latin-1")
            return own == marker if own.partition(" ")[0] == marker.partition(" ")[0] else None
        return None

    def is_named(self, key: str, names: list[str]) -> bool:
        """Tell whether `names` mean the files that the run had under `key`, whatever those hold now."""
        inputs = self.inputs.get(key, [])
        return len(names) == len(inputs) and all(map(self._is_named, [key] * len(names), names, inputs))

    def _is_named(self, key: str, name: str, recorded: Input) -> bool:
        place = Path(place_of(name))
        if name == recorded.name or place in map(Path, recorded.places):
            return True
        # The run that held the weights has moved, and has replaced them since, but its spare shows that it is that run.
        fingerprint = self.identity.get(weights_entry(key))
        if not fingerprint or not spare_folder(place, fingerprint).exists():
            return False
        before = Path(recorded.places[-1])
        return place.name == before.name and not spare_folder(before, fingerprint).exists()

    def _inputs(self, folder: str, paths: Mapping[str, list[tuple[str, str]]]) -> dict[str, list[Input]]:
        def moved(place: str) -> str:
            return place if "://" in place else place_of(self.folder / os.path.relpath(place, folder))

        return {key: [Input(name, [moved(place), place]) for name, place in each] for key, each in paths.items()}


def training_marker(job: Job) -> str:
    return f"{defaults_id(job)} {training_id(job)}"


def latest_identity(folder: Path) -> Identity:
    with suppress(OSError, ValueError, TypeError):
        return dict(read_json_value(folder / IDENTITY_FILE))
    return {}


def record_inputs(folder: Path, config: ModelConfig, places: Mapping[str, str]) -> None:
    """`places` has the names that lead elsewhere than they say."""
    with written_aside(folder / INPUTS_FILE) as draft:
        draft.write_text(json.dumps({"folder": place_of(folder), "paths": _places(config, places)}))


def _places(config: ModelConfig, known: Mapping[str, str]) -> dict[str, list[tuple[str, str]]]:
    """Leave out the URLs that training does not open, since nothing has checked those for credentials."""
    paths = {
        key: names for key, names in paths_of(config).items() if TRAINED_KEY.fullmatch(key) or "://" not in str(names)
    }
    return {key: [(name, known.get(name) or place_of(name)) for name in names] for key, names in paths.items()}
