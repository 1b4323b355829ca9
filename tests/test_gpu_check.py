"""Every part of `make gpu-check` runs and passes on the CPU, at its small size."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import report
from tests.support.processes import run_python
from tests.support.runs import only_on_cpu

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), only_on_cpu]


def run_in_a_fork(function, arguments, timeout):
    """Stand in for the harness's fresh processes. The part `plan` still starts its own, to measure their memory."""
    return run_python("-m", "benchmarks.harness", function, json.dumps(arguments, default=str), timeout=None)


@pytest.mark.parametrize("part", gpu_check.PARTS)
def test_a_part_passes(part, monkeypatch):
    monkeypatch.setattr(report, "run_in_a_process", run_in_a_fork)
    monkeypatch.setattr("sys.argv", ["gpu_check", "--size", "small", "--only", part])
    with patch.dict(os.environ), pytest.raises(SystemExit) as stop:
        gpu_check.main()
    written = Path("gpu_check.md").read_text()
    assert not stop.value.code, written
    assert "| --- |" in written, "The part has measured nothing."
