"""Changes to a file that are easy to miss."""

import os


def flip_bit(path, position, bit=0):
    """Damage a file in place. It keeps its size and its modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(position)
        (byte,) = file.read(1)
        file.seek(position)
        file.write(bytes([byte ^ 1 << bit]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
