"""Ranges of a file's bytes, which are read only when they are needed."""

import io
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from isotron.errors import IsotronError


@dataclass(frozen=True)
class Member:
    """A range of bytes: a file, a file of an archive, or a part of either."""

    name: str
    size: int
    read_at: Callable[[int, int], bytes]
    """A function that reads bytes, given their offset and their length."""
    offset: int = 0

    def part(self, offset: int, size: int) -> "Member":
        if not 0 <= offset <= offset + size <= self.size:
            raise IsotronError(f"{self.name} is damaged: it has {self.size:,} bytes, but needs {offset + size:,}.")
        return Member(self.name, size, self.read_at, self.offset + offset)

    def read(self) -> bytes:
        try:
            content = self.read_at(self.offset, self.size)
        except (OSError, zlib.error) as error:
            raise IsotronError(f"Cannot read {self.name}: {error}") from error
        if len(content) != self.size:
            raise IsotronError(f"{self.name} is cut short.")
        return content

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_MemberFile(self))


class _MemberFile(io.RawIOBase):
    def __init__(self, member: Member) -> None:
        self._member = member
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._member.size}[whence]
        if origin + offset < 0:
            raise OSError("it is too short")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self._member.size - self._position), 0)
        if size:
            buffer[:size] = self._member.part(self._position, size).read()
        self._position += size
        return size


def whole_file(path: Path, name: str) -> Member:
    status = path.stat()
    return Member(name, status.st_size, partial(_read_file, path, status))


def _read_file(path: Path, opened: os.stat_result, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        now = os.fstat(file.fileno())
        if (now.st_size, now.st_mtime_ns) != (opened.st_size, opened.st_mtime_ns):
            raise IsotronError(f"{path} has been replaced since it was opened.")
        file.seek(offset)
        return file.read(size)
