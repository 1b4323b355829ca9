"""Runs a contender in a process of its own, so that none inherits another's memory."""

import json
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from isotron.allocator import keep_freed_memory
from isotron.commands.main import collect_garbage_rarely

CPU_TIME = "ISOTRON_BENCHMARK_CPU_TIME"
"""The environment variable that makes contenders report CPU time instead of wall time."""
WARM_UP = "ISOTRON_BENCHMARK_WARM_UP"
"""The variable that tells contenders how many steps to take before the clock starts."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    data: Path
    gsm8k: Path | None
    precision: str | None
    rounds: int
    steps: int
    gpt: str
    bert: str
    t5: str
    scratch: Path

    @property
    def batches(self) -> int:
        return warm_up_steps() + self.steps


@dataclass
class Contender:
    name: str
    call: Callable[[], dict[str, Any]]
    runs: list[dict[str, Any]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(run["seconds"] for run in self.runs)


def compete(teams: Sequence[Sequence[Contender]], rounds: int) -> None:
    """Run every contender once, in turn. The later rounds repeat the best of each team."""
    for number in range(rounds):
        for team in teams:
            for contender in [min(team, key=lambda each: each.runs[0]["seconds"])] if number else team:
                contender.runs.append(contender.call())


def warm_up_steps() -> int:
    return int(os.environ.get(WARM_UP, 1))


def timed_seconds(ends_of_steps: Sequence[float]) -> float:
    return ends_of_steps[-1] - ends_of_steps[warm_up_steps() - 1]


def run_alone(function: str, **arguments: Any) -> dict[str, Any]:
    """Calls `module.function` of this package. Adds the process's `peak` memory, in GiB, to the dict it returns."""
    result = run_in_a_process(function, arguments)
    if result.returncode:
        sys.exit(f"{function} failed with {arguments}:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def run_in_a_process(
    function: str, arguments: dict[str, Any], timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", __spec__.name, function, json.dumps(arguments, default=str)]
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}  # Trainer takes all.
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | one_gpu, timeout=timeout)


def as_source(model: str) -> str:
    return model if Path(model).exists() else f"hf://{model}"


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def hardware() -> str:
    if device() == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = name[1] if name else platform.processor()
    return f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def now() -> float:
    if device() == "cuda":
        torch.cuda.synchronize()
    return time.process_time() if CPU_TIME in os.environ else time.perf_counter()


def peak_memory() -> float:
    return torch.cuda.max_memory_allocated() / 2**30 if device() == "cuda" else resident_peak()


def resident_peak() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
    # Linux carries ru_maxrss over from the parent.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def reset_peak_memory() -> None:
    if device() == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def with_spread(values: list[float], form: str = ",.0f") -> str:
    """Format the median and the range."""
    spread = f"{min(values):{form}} to {max(values):{form}}" if len(values) > 1 else "one run"
    return f"{statistics.median(values):{form}} ({spread})"


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n\n{markdown_table(header, rows)}", flush=True)


if __name__ == "__main__":
    collect_garbage_rarely()  # Every contender gets the settings of the `isotron` command.
    keep_freed_memory()
    module, _, name = sys.argv[1].rpartition(".")
    outcome = getattr(import_module(f"benchmarks.{module}"), name)(**json.loads(sys.argv[2]))
    print("\n" + json.dumps({"peak": peak_memory(), **(outcome or {})}))
