"""Sets up glibc's allocator for training on the CPU."""

import ctypes
import os
import platform

MMAP_THRESHOLD = 2**25
"""glibc maps a block of this many bytes on its own. It allows no higher threshold."""


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's memory back to the kernel, which would have to clear its pages again."""
    # From malloc.h.
    trim_threshold = -1
    mmap_threshold = -3
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, MMAP_THRESHOLD)
