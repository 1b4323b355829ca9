"""Derives a seed from the purpose of a random stream, so that no draw depends on an earlier one."""

import hashlib


def derive_seed(seed: int, *purpose: object) -> int:
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
