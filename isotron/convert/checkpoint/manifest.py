"""checkpoint.json: what a checkpoint is of, and a checksum of each of its files and of itself."""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from isotron.configs.files import read_json_value
from isotron.errors import IsotronError

FORMAT_VERSION = 2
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
    """What must stay the same for a run to be the same run, by config key."""
    metrics: dict[str, float]
    scored_on: str
    """Validation metrics compare only between checkpoints that agree in this."""
    files: dict[str, Checksum]
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            values = read_json_value(folder / MANIFEST)
            version = values["format_version"]
            if version != 1 and values.pop(_OWN_CHECKSUM) != _crc_of(values):
                raise DamagedCheckpointError(f"{folder} is damaged: {MANIFEST} fails its checksum.")
            if version > FORMAT_VERSION:
                raise IsotronError(f"{folder} has checkpoint format {version}, which needs a newer Isotron.")
            return cls(**values)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"{folder} is damaged: {MANIFEST} is missing or unreadable.") from error

    def write(self, folder: Path) -> None:
        values = asdict(self)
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
