"""Measures how long a large file of records takes to open: the first time, and from the token cache."""

import json
import time
from itertools import cycle

from benchmarks.harness import Setup, as_source, print_table, run_alone
from benchmarks.ours import open_model

FIELD_CHARACTERS = 120


def report(setup: Setup) -> None:
    records = [json.loads(line) for line in setup.data.read_text().splitlines() if line.strip()]
    rows = []
    for count in (100_000, 1_000_000):
        path = setup.scratch / "many.jsonl"
        with path.open("w") as file:
            for number, record in zip(range(count), cycle(records)):
                row = {name: f"{number} {record[name][:FIELD_CHARACTERS]}" for name in ("input", "output")}
                print(json.dumps(row), file=file)
        overrides = [f"model.restore_from_path='{as_source(setup.gpt)}'", f"model.data.train_ds.file_names='{path}'"]
        overrides.append(f"model.data.index_mapping_dir='{setup.scratch}'")
        first, again = (run_alone("start_up.first_batch", overrides=overrides) for _ in range(2))
        figures = [f"{run[key]:.1f}" for run in (first, again) for key in ("seconds", "peak")]
        rows.append([f"{count:,}", f"{path.stat().st_size / 2**20:.0f}", *figures])
    header = ["records", "MiB", "first time, s", "peak GiB", "from the cache, s", "peak GiB"]
    print_table("From a JSONL file to its first batch, in one run each", header, rows)


def first_batch(overrides: list[str]) -> dict[str, float]:
    model = open_model("gpt_sft", overrides)
    _ = model.tokenizer
    start = time.perf_counter()
    model._runtime.data.training.batch(0)
    return {"seconds": time.perf_counter() - start}
