"""Sets up glibc's allocator for work on the CPU."""

import ctypes
import mmap
import os
import platform
from contextlib import suppress
from functools import cache

_MMAP_THRESHOLD = 2**25
"""The size from which glibc maps a block on its own, outside the heap. It allows no higher threshold."""

_MMAP_THRESHOLD_WHEN_SHORT = 2**17
_RESERVE_BYTES = 2**27
# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's memory to the kernel, which would have to zero its pages again."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if _has_glibc() and not is_tuned:
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD)
        if _has_address_limit():  # Each thread's own arena would take 64 MiB of it.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Give the heap's free pages back to the kernel, so that its gaps do not add up over a long job."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


class AddressReserve:
    """Address space that is reserved under `ulimit -v`, for use after an allocation has failed.

    The heap has then taken all that the limit allows, and seldom shrinks. New threads and oneDNN's compiled kernels
    cannot use the heap, so they would fail however small the next attempt is.
    """

    def __init__(self) -> None:
        self._mapping: mmap.mmap | None = None

    def hold(self) -> None:
        """Reserve the space, once, if the process has a limit."""
        if self._mapping is None and _has_glibc() and _has_address_limit():
            with suppress(OSError):
                self._mapping = mmap.mmap(-1, _RESERVE_BYTES, prot=0)

    def release(self) -> None:
        """Release the space, and keep the heap from growing into it."""
        if self._mapping is not None:
            self._mapping.close()
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_WHEN_SHORT)
            libc.mallopt(_M_ARENA_MAX, 1)
            libc.malloc_trim(0)


def _has_address_limit() -> bool:
    import resource  # Windows has no such module.

    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


@cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
