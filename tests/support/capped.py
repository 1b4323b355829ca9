"""Runs Python code in a process that may allocate at most 2 GiB."""

import subprocess
import sys

_CAP = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))\n"


def run_capped(code, *arguments, timeout=240):
    """Run `code` under the cap, and return what it printed. The timeout only ends a test that would hang."""
    command = [sys.executable, "-c", _CAP + code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
