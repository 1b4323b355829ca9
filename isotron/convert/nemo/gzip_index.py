"""Reads any part of a gzip file. Python's gzip would start again at the top for every step back."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

SPACING = 2**22
"""How many unpacked bytes lie between two bookmarks. A bookmark takes about 40 kB."""
_BLOCK_BYTES = 2**16
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


class _Bookmark(NamedTuple):
    position: int
    packed_position: int
    decompressor: Any


class GzipIndex:
    """It goes through the file once, and keeps the decompressor's state along the way."""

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
