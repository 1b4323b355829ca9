"""Checks Isotron against transformers on this machine's GPU, races it against its peers, and writes a report."""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.gpu_check import races
from benchmarks.gpu_check.report import Section, run_part
from benchmarks.harness import device, hardware

CHECKS = {
    "kernels": "Fused kernels, and waits for the device",
    "recipes": "Every recipe's step against transformers in fp64",
    "splits": "The splits that one device allows, against transformers in fp64",
    "dropout": "Steps with dropout, against transformers with the same masks and against another split",
    "prefixes": "Steps with shared prefixes, against transformers in fp64",
    "layers": "Steps with experts and their balancing loss, and with Gemma's layers, against transformers in fp64",
    "resume": "A stopped and resumed run against an unbroken one, with dropout",
    "generation": "Greedy generation against transformers in fp64",
    "plan": "The peak memory that `isotron plan` predicts against the measured one",
}
PARTS = [*CHECKS, *races.TITLES]
_PACKAGES = ("torch", "triton", "megatron-core", "transformer-engine", "transformers", "lightning")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--size", choices=races.SIZES, help="of the races' model; by default 1b on a GPU, else small")
    parser.add_argument("--report", type=Path, default=Path("gpu_check.md"), help="the Markdown file to write")
    options = parser.parse_args()
    size = races.SIZES[options.size or ("1b" if device() == "cuda" else "small")]

    started = time.monotonic()
    sections = list[Section]()

    def add(section: Section) -> None:
        """The report is whole after every part, in case the machine is taken away."""
        sections.append(section)
        print(section.markdown(), flush=True)
        options.report.write_text(_report(sections, time.monotonic() - started), "utf-8")

    with tempfile.TemporaryDirectory(prefix="isotron-") as scratch:
        os.environ.update(HF_HUB_OFFLINE="1", XDG_CACHE_HOME=scratch)
        if device() == "cuda":
            os.environ["ISOTRON_TEST_GPU"] = "1"  # The checks borrow the tests' tasks and references.
        # The checks time nothing, and are too small to fill a GPU, so they run side by side.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            chosen = [name for name in CHECKS if name in options.only]
            for section in pool.map(lambda name: run_part(CHECKS[name], name, Path(scratch)), chosen):
                add(section)
        for name in races.TITLES:
            if name in options.only:
                add(races.race(name, size, Path(scratch)))

    print(f"{_verdict(sections, time.monotonic() - started)} The report is {options.report}.")
    sys.exit(any(section.failures for section in sections))


def _report(sections: list[Section], seconds: float) -> str:
    heading = f"# GPU check\n\n{hardware()}. {', '.join(filter(None, map(_versioned, _PACKAGES)))}.\n"
    notice = "" if device() == "cuda" else "**No GPU was found, so all of this ran on the CPU.** "
    return "\n".join([heading, f"{notice}{_verdict(sections, seconds)}\n", *(each.markdown() for each in sections)])


def _verdict(sections: list[Section], seconds: float) -> str:
    failures = sum(len(section.failures) for section in sections)
    return f"{failures or 'Nothing'} failed in {len(sections)} parts, which took {seconds:.0f} s."


def _versioned(package: str) -> str | None:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return None


if __name__ == "__main__":
    main()
