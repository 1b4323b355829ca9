"""`isotron runs` lists the runs in a folder, as a table or as JSON."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from isotron.commands.console import output
from isotron.commands.main import COMMANDS
from isotron.errors import IsotronError, printable
from isotron.progress import console
from isotron.runs.stored_run import DEFAULT_ROOT
from isotron.runs.summaries import Best, RunSummary, differing_keys, find_runs

_ABSENT = "-"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="isotron runs", description=COMMANDS["runs"])
    parser.add_argument("folder", nargs="?", default=DEFAULT_ROOT, help=f"searched in depth; by default {DEFAULT_ROOT}")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each run")
    options = parser.parse_args(arguments)
    root = Path(options.folder).expanduser()
    if not root.is_dir():
        raise IsotronError(f"There is no folder {printable(root)}. Name the one that has the runs: isotron runs FOLDER")
    runs = find_runs(root, lambda message: console.print(f"Warning: {message}", style="yellow"))
    if not runs:
        raise IsotronError(f"There is no run in {printable(root)}.")
    keys = differing_keys(runs)
    if options.json:
        for run in runs:
            print(json.dumps(_as_json(run, keys), default=str))
    else:
        _print_table(runs, keys, root)


def _as_json(run: RunSummary, keys: Sequence[str]) -> dict[str, Any]:
    settings = {key: run.settings[key] for key in keys if key in run.settings}
    best = {name: each._asdict() for name, each in run.best.items()}
    return {"folder": str(run.folder), "step": run.step, "settings": settings, "best": best}


def _print_table(runs: Sequence[RunSummary], keys: Sequence[str], root: Path) -> None:
    """Print a table that is wide enough to cut no value."""
    metrics = list(dict.fromkeys(name for run in runs for name in run.best))
    rows = [["run", "step", *(_heading(key, keys) for key in keys), *metrics]]
    for run in runs:
        name = run.folder.relative_to(root) if run.folder != root else root.resolve().name
        settings = [_setting(run.settings[key]) if key in run.settings else _ABSENT for key in keys]
        scores = [_score(run.best[metric]) if metric in run.best else _ABSENT for metric in metrics]
        rows.append([str(name), _ABSENT if run.step is None else str(run.step), *settings, *scores])
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        output.print("  ".join(cells).rstrip(), style="bold" if row is rows[0] else None)


def _heading(key: str, keys: Sequence[str]) -> str:
    """Shorten a key to its last two parts, unless another key ends the same way."""
    short = ".".join(key.split(".")[-2:])
    is_clear = sum(f".{other}".endswith(f".{short}") for other in keys) == 1
    return (short if is_clear else key).removeprefix("model.").removeprefix("trainer.")


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _score(best: Best) -> str:
    return f"{best.value:.4f} at {best.step}" + (" (last)" if best.mode == "last" else "")
