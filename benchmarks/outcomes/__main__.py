"""Trains each recipe with only a model and a data file, and its usual peer likewise, and scores both on held-out data.

    python -m benchmarks.outcomes FOLDER [JOB ...]

FOLDER has the public files that docs/performance.md lists. It exits with 1 if a peer does better on any job.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import transformers

from benchmarks.harness import hardware, print_table, run_alone
from benchmarks.outcomes.data import write_jsonl
from benchmarks.outcomes.jobs import JOBS, Job, train_with_isotron

_HEADER = ["Recipe", "Model", "Rows", "Held-out score", "Before", "Isotron", "Peer", "The peer is"]


def compare(job: Job, folder: Path, scratch: Path) -> tuple[list[str], bool]:
    """Return the job's row of the table, and whether Isotron's model is at least as good as the peer's."""
    split = job.make_data(folder)
    rows = write_jsonl(scratch / "train.jsonl", split.train)
    train_with_isotron(job, rows, scratch / "ours")
    run_alone(f"outcomes.peers.{job.peer_function}", model=job.model, rows=rows, out=scratch / "peer")

    measure = job.measure
    ours, peer = (measure.score(str(scratch / side), split.held_out, job.model) for side in ("ours", "peer"))
    before = "" if measure.needs_new_head else f"{measure.score(job.model, split.held_out, job.model):.3f}"
    name = f"{measure.name} {'↑' if measure.higher_is_better else '↓'}"
    row = [f"`{job.name}`", job.model.split("/")[1], str(len(split.train)), name, before, f"{ours:.3f}", f"{peer:.3f}"]
    return [*row, job.peer], ours >= peer if measure.higher_is_better else ours <= peer


def main() -> None:
    jobs = {job.name: job for job in JOBS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"by default all: {', '.join(jobs)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(jobs):
        parser.error(f"there is no job {min(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    start = time.monotonic()
    table = []
    behind = []
    for name in arguments.jobs or jobs:
        with tempfile.TemporaryDirectory(prefix="isotron-") as scratch:
            row, is_as_good = compare(jobs[name], arguments.folder, Path(scratch))
        print(*row, sep="  ", file=sys.stderr)
        table.append(row)
        behind += [] if is_as_good else [name]
    print_table(f"{hardware()}, {(time.monotonic() - start) / 60:.0f} minutes", _HEADER, table)
    if behind:
        sys.exit(f"The peer does better on {', '.join(behind)}.")


if __name__ == "__main__":
    main()
