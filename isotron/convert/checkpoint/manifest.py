"""Reads and writes checkpoint.json, which describes a checkpoint and has checksums of its files and of itself."""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from isotron.configs.files import read_json_value
from isotron.configs.migration import CHECKPOINT_FORMAT, migrate_manifest
from isotron.errors import IsotronError

MANIFEST = "checkpoint.json"
_OWN_CHECKSUM = "crc32"

Checksum = list[int]
"""A file's size and CRC-32, or nothing if it is missing."""


class DamagedCheckpointError(IsotronError):
    pass


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


@dataclass(frozen=True)
class Manifest:
    global_step: int
    optimizer_updates: int
    identity: dict[str, Any]
    """The values that must stay the same when the run resumes, by config key."""
    metrics: dict[str, float]
    scored_on: str
    """The fingerprint of the validation data. Metrics compare only between checkpoints that agree in it."""
    files: dict[str, Checksum]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            values = read_json_value(folder / MANIFEST)
            # A manifest without a checksum is compared with the trainer's state on resuming.
            if values.pop(_OWN_CHECKSUM, None) not in (None, _crc_of(values)):
                raise DamagedCheckpointError(f"{folder} is damaged: {MANIFEST} fails its checksum.")
            return cls(**migrate_manifest(values, folder))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpointError(f"{folder} is damaged: {MANIFEST} is missing or unreadable.") from error

    def write(self, folder: Path) -> None:
        values = asdict(self) | {"format_version": CHECKPOINT_FORMAT}
        (folder / MANIFEST).write_text(json.dumps(values | {_OWN_CHECKSUM: _crc_of(values)}, indent=1))

    def require_match(self, folder: Path, actual: Mapping[str, Checksum]) -> None:
        for name, found in actual.items():
            size, crc = self.files[name]
            if not found:
                raise DamagedCheckpointError(f"{folder} is damaged: {name} is missing.")
            if found[0] != size:
                raise DamagedCheckpointError(f"{folder} is damaged: {name} has {found[0]:,} of {size:,} bytes.")
            if found[1] != crc:
                raise DamagedCheckpointError(f"{folder} is damaged: {name} fails its checksum.")


def checksums(folder: Path, names: Iterable[str]) -> dict[str, Checksum]:
    return {name: _checksum(folder / name) for name in names}


def _checksum(path: Path) -> Checksum:
    size = crc = 0
    try:
        with path.open("rb") as file:
            while block := file.read(2**22):
                size += len(block)
                crc = zlib.crc32(block, crc)
    except FileNotFoundError:
        return []
    return [size, crc]


def _crc_of(values: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(values).encode())
