"""Runs Python code in a process that may allocate at most 2 GiB."""

from tests.support.processes import run_python

# The cap also counts memory that is reserved and never used: each thread's stack and arena, and Arrow's pool, which
# `conftest.py` turns off. A tiny training run then counts 0.7 GiB, and no pool of threads grows with the cores.
_CAP = """
import ctypes, resource
if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
    mallopt(-8, 1)  # M_ARENA_MAX
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
"""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


def run_capped(code, *arguments, timeout=240):
    """Run `code` under the cap, and return what it printed. The timeout only ends a test that would hang."""
    result = run_python("-c", _CAP + code, *arguments, env=_ONE_THREAD, timeout=timeout)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
