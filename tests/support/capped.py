"""Runs Python code in a process that may allocate at most 2 GiB."""

import os
import subprocess
import sys

_CAP = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))\n"
# The cap also counts memory that is reserved and never used: each thread's stack and arena, and Arrow's pool.
# With these settings a tiny training run counts 0.7 GiB, and no pool of threads grows with the number of cores.
_FEW_RESERVATIONS = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), "1"),
    "MALLOC_ARENA_MAX": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


def run_capped(code, *arguments, timeout=240):
    """Run `code` under the cap, and return what it printed. The timeout only ends a test that would hang."""
    command = [sys.executable, "-c", _CAP + code, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=os.environ | _FEW_RESERVATIONS
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
