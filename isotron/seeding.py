"""Random streams that are named by what they are for, so that no draw depends on an earlier one."""

import hashlib


def derive_seed(seed: int, *purpose: object) -> int:
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
