"""Reads the files of a .nemo archive, which is a tar or a folder, in place and without unpacking it."""

import re
import tarfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from isotron.configs.files import parse_yaml, read_bounded, require_size
from isotron.convert.byte_ranges import Member, whole_file
from isotron.convert.location import ARCHIVE_SUFFIXES, CONFIG_FILE
from isotron.errors import IsotronError
from isotron.hashing import file_digest

_GZIP_MAGIC = b"\x1f\x8b"
SPACING = 2**22
"""The number of decompressed bytes between two bookmarks of a gzip file. A bookmark takes about 40 kB."""
_BLOCK_BYTES = 2**16
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


def is_archive(path: Path) -> bool:
    """Tell whether `path` is an archive. Only its config's keys tell an unpacked one from a saved Isotron model."""
    if path.is_file():
        return path.suffix in ARCHIVE_SUFFIXES
    with suppress(OSError, ValueError):
        text = read_bounded(path / CONFIG_FILE).decode()
        return not re.search("^format_version:", text, re.M) and bool(re.search("^(target|nemo_version):", text, re.M))
    return False


class Archive:
    def __init__(self, path: Path, may_link_out: bool = False) -> None:
        """List the archive's files. `may_link_out` is for the Hub's cache, in which every file is a link."""
        self.path = path
        try:
            self.members = dict(self._of_folder(may_link_out) if path.is_dir() else self._of_tar())
        except (OSError, tarfile.TarError, zlib.error) as error:
            raise IsotronError(f"{path} is no .nemo archive, or is damaged: {error}.") from error

    def __getitem__(self, name: str) -> Member:
        if name not in self.members:
            raise IsotronError(f"{self.path} has no {name}.")
        return self.members[name]

    def mapping(self, name: str) -> dict[str, Any]:
        """Parse a YAML or JSON file that holds a mapping."""
        file = self[name]
        require_size(file.size, file.name)
        try:
            values = parse_yaml(file.read(), file.name)
        except (yaml.YAMLError, ValueError) as error:
            raise IsotronError(f"{file.name} is not plain YAML or JSON: {error}") from error
        if not isinstance(values, dict):
            raise IsotronError(f"{file.name} should hold a group of keys.")
        return values

    def artifact(self, cited: str, key: str) -> Member:
        """Find the file that a config's `key` names. Older configs give its path from before it was packed."""
        file_name = PurePosixPath(cited.removeprefix("nemo:")).name
        with_hash = (name for name in self.members if re.fullmatch(f"[0-9a-f]{{32}}_{re.escape(file_name)}", name))
        name = file_name if file_name in self.members else next(with_hash, None)
        if name is None:
            raise IsotronError(f"{key} is {cited!r}, which is not in {self.path}. Files outside it are not read.")
        require_size(self.members[name].size, self.members[name].name)
        return self.members[name]

    def digests(self) -> list[str]:
        if not self.path.is_dir():
            return [file_digest(self.path)]
        names = [name for name in sorted(self.members) if "model_weights" in name or name == CONFIG_FILE]
        return [file_digest(self.path / name) for name in names]

    def _of_folder(self, may_link_out: bool) -> Iterator[tuple[str, Member]]:
        root = self.path.resolve()
        for path in self.path.rglob("*"):
            name = path.relative_to(self.path).as_posix()
            if path.is_symlink() and not may_link_out and not path.resolve().is_relative_to(root):
                raise IsotronError(f"{self.path} is refused: {name} is a link that leaves it.")
            if path.is_file():
                yield name, whole_file(path, f"{name} in {self.path}")

    def _of_tar(self) -> Iterator[tuple[str, Member]]:
        whole = whole_file(self.path, str(self.path))
        if whole.part(0, min(whole.size, 2)).read() == _GZIP_MAGIC:
            index = GzipIndex(whole.read_at)
            whole = Member(whole.name, index.size, index.read_at)
        with tarfile.open(fileobj=whole.open(), mode="r:") as tar:
            for entry in tar:
                name = PurePosixPath(entry.name)
                if name.is_absolute() or ".." in name.parts:
                    raise IsotronError(f"{self.path} is refused: its path {entry.name} leaves it.")
                if entry.isdir():
                    continue
                if not entry.isfile() or entry.issparse():
                    raise IsotronError(f"{self.path} is refused: {entry.name} is a link or another special file.")
                yield str(name), Member(f"{name} in {self.path}", entry.size, whole.read_at, entry.offset_data)


class _Bookmark(NamedTuple):
    position: int
    packed_position: int
    decompressor: Any


class GzipIndex:
    """Random access to a gzip file, through decompressor states that one pass over it saves.

    Python's gzip would decompress from the start again for every backward seek.
    """

    def __init__(self, read_packed: Callable[[int, int], bytes]) -> None:
        self._read_packed = read_packed
        self._bookmarks = [_Bookmark(0, 0, zlib.decompressobj(_GZIP_FORMAT))]
        self.size = 0
        for _, after in self._blocks(self._bookmarks[0]):
            self.size = after.position
            if after.position - self._bookmarks[-1].position >= SPACING:
                self._bookmarks.append(after._replace(decompressor=after.decompressor.copy()))

    def read_at(self, offset: int, size: int) -> bytes:
        nearest = bisect_right(self._bookmarks, offset, key=lambda bookmark: bookmark.position) - 1
        parts = []
        for block, after in self._blocks(self._bookmarks[nearest]):
            start = after.position - len(block)
            parts.append(block[max(offset - start, 0) : offset + size - start])
            if after.position >= offset + size:
                break
        return b"".join(parts)

    def _blocks(self, start: _Bookmark) -> Iterator[tuple[bytes, _Bookmark]]:
        position, packed_position, decompressor = start
        decompressor = decompressor.copy()
        while not decompressor.eof:
            packed = self._read_packed(packed_position, _BLOCK_BYTES)
            if not packed:
                raise zlib.error("it is cut short")
            block = decompressor.decompress(packed)
            position += len(block)
            packed_position += len(packed)
            yield block, _Bookmark(position, packed_position, decompressor)
