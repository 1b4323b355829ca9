"""Trains each recipe with only a model and a data file, and its usual peer likewise, and scores both on held-out data.

    python -m benchmarks.outcomes FOLDER [JOB ...]

FOLDER has the public files that docs/performance.md lists. It exits with 1 if a peer does better on any job.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.harness import device, hardware, print_table
from benchmarks.outcomes.jobs import JOBS, compare

_HEADER = ["Recipe", "Model", "Rows", "Held-out score", "Before", "Isotron", "Peer", "The peer is"]


def main() -> None:
    jobs = [job.name for job in JOBS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"by default all: {', '.join(jobs)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(jobs):
        parser.error(f"there is no job {min(unknown)}")
    chosen = arguments.jobs or jobs

    # Small batches gain little from a second thread, so on a CPU two jobs share the cores.
    workers = 2 if device() == "cpu" else 1
    os.environ["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // workers, 1))
    start = time.monotonic()
    with ProcessPoolExecutor(workers, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = list(pool.map(partial(compare, folder=arguments.folder), chosen))
    minutes = (time.monotonic() - start) / 60
    print_table(f"{hardware()}, {minutes:.0f} minutes", _HEADER, [row for rows, _ in results for row in rows])
    if behind := [name for name, (_, is_as_good) in zip(chosen, results, strict=True) if not is_as_good]:
        sys.exit(f"The peer does better on {', '.join(behind)}.")


if __name__ == "__main__":
    main()
