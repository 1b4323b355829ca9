"""The sections of the report, and a way to fill them that outlasts a crash."""

import json
import subprocess
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness import markdown_table, run_in_a_process

_MOST_SECONDS = 420
_ROW = "ROW "


@dataclass
class Section:
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """What failed, and its traceback or its figures."""

    def markdown(self) -> str:
        failures = [f"**{name} failed:**\n\n```text\n{text.strip()}\n```" for name, text in self.failures.items()]
        table = [markdown_table(self.header, self.rows)] if self.rows else []
        return "\n\n".join([f"## {self.title}", *table, *self.notes, *failures]) + "\n"


def attempt(name: str, measure: Callable[[], dict[str, Any]]) -> None:
    """In a part's process: prints a row at once, so that a later crash cannot lose it. An error is a row too."""
    try:
        row = measure()
    except Exception:
        row = {"error": traceback.format_exc(limit=-8)}
    print(f"\n{_ROW}{json.dumps({'name': name, **row})}", flush=True)


def collect(function: str, **arguments: Any) -> list[dict[str, Any]]:
    """The rows that `function` gives in a process of its own. After a fault, CUDA is of no use to that process."""
    try:
        result = run_in_a_process(function, arguments, timeout=_MOST_SECONDS)
        output = result.stdout
        error = f"Exit code {result.returncode}.\n{result.stderr[-3000:]}" if result.returncode else None
    except subprocess.TimeoutExpired as expired:
        output = (expired.stdout or b"").decode(errors="replace")
        error = f"It was stopped after {_MOST_SECONDS} s."
    rows = [json.loads(line.removeprefix(_ROW)) for line in output.splitlines() if line.startswith(_ROW)]
    return [*rows, {"name": "its process", "error": error}] if error else rows


def run_part(title: str, name: str, scratch: Path) -> Section:
    section = Section(title, ["", "measured", "allowed", ""])
    for row in collect(f"gpu_check.checks.{name}", folder=scratch / name):
        is_ok = row.get("is_ok", False)
        section.rows.append([row["name"], row.get("measured", ""), row.get("allowed", ""), "ok" if is_ok else "FAILED"])
        if not is_ok:
            section.failures[row["name"]] = row.get("error") or f"{row['measured']}, where {row['allowed']} is allowed."
    return section
