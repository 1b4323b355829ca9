"""Compares `isotron predict` with transformers' pipeline, from a JSONL file of texts to one of predictions."""

import json
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from benchmarks.harness import (
    Contender,
    Setup,
    compete,
    device,
    now,
    print_table,
    resident_peak,
    run_alone,
    with_spread,
)
from benchmarks.races import ROUTES_TO_ONEDNN
from isotron.allocator import keep_freed_memory
from isotron.commands.main import collect_garbage_rarely, main
from isotron.commands.predict import LIBRARY_SETTINGS
from isotron.nn import cpu_kernels

LABELS = ("billing", "delivery", "refund", "other")
LONGEST_TEXT = 512
ROWS = {"cpu": 200, "cuda": 20_000}
BATCH_SIZES = {"cpu": (1, 2, 4), "cuda": (8, 16, 32, 64, 128)}
"""On a CPU, padding soon outweighs a larger size."""
SORTED_BATCH_SIZES = {"cpu": (2, 4, 8), "cuda": (32, 64, 128, 256)}
WARM_UP_ROWS = 8
MEMORY_ROWS = (4_000, 40_000)
SMALL_SHAPE = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 128}


def classify(setup: Setup) -> None:
    count = ROWS[device()]
    rows = run_alone(
        "predict.race",
        model=_classifier(setup.bert, setup.scratch / "classifier"),
        texts=_write_texts(setup, count),
        warm_up=_write_texts(setup, WARM_UP_ROWS),
        dtype="bfloat16" if setup.precision == "bf16" else "float32",
        rounds=setup.rounds,
    )["rows"]
    header = ["", "rows/s", "Isotron's lead", "same labels", "largest difference in probability"]
    print_table(f"Classifying {count:,} texts with {setup.bert}", header, rows)


def memory(setup: Setup) -> None:
    """Measure the peak for two sizes of file. The model is small, so that it hides no growth and takes little time."""
    model = _classifier(setup.bert, setup.scratch / "small", **SMALL_SHAPE)
    output = setup.scratch / "small.csv"
    rows = []
    for count in MEMORY_ROWS:
        texts = _write_texts(setup, count)
        with patch.dict(os.environ, LIBRARY_SETTINGS):
            peak = run_alone("predict.on_the_cpu", model=model, rows=texts, output=output)["resident"]
        rows.append([f"{count:,}", f"{texts.stat().st_size / 2**20:,.1f}", f"{peak:,.0f}"])
    print_table("Memory of predicting with a two-layer BERT", ["rows", "input MiB", "peak resident MiB"], rows)


def race(model: str, texts: str, warm_up: str, dtype: str, rounds: int) -> dict[str, Any]:
    """Time each contender from its input file to its output file, which includes loading the model.

    Each side has one process for all its runs, since its imports would take longer than its work. Only Isotron's has
    the library settings of `isotron predict`, which might slow the pipeline down.
    """
    workers: dict[Callable[..., None], Pool] = {_ours: _worker(LIBRARY_SETTINGS), _pipeline: _worker({})}

    def contender(name: str, function: Callable[..., None], **settings: Any) -> Contender:
        return Contender(name, lambda: workers[function].apply(_timed, (function, model, texts, dtype), settings))

    for function, worker in workers.items():
        worker.apply(_timed, (function, model, warm_up, dtype))
    teams = [
        [contender("Isotron", _ours)],
        *[[contender("Isotron without its routing to oneDNN", _ours, with_onednn=False)]] * ROUTES_TO_ONEDNN,
        [contender(f"pipeline, batch size {size}", _pipeline, batch_size=size) for size in BATCH_SIZES[device()]],
        [
            contender(f"pipeline on sorted rows, batch size {size}", _pipeline, batch_size=size, by_length=True)
            for size in SORTED_BATCH_SIZES[device()]
        ],
    ]
    with workers[_ours], workers[_pipeline]:
        compete(teams, rounds)
    return {"rows": [_row(each, teams[0][0]) for team in teams for each in team]}


def _worker(environment: dict[str, str]) -> Pool:
    with patch.dict(os.environ, environment):
        return multiprocessing.get_context("spawn").Pool(1)


def _timed(function: Callable[..., None], model: str, texts: str, dtype: str, **settings: Any) -> dict[str, Any]:
    collect_garbage_rarely()  # As in the other races, the peer gets these two settings of the `isotron` command too.
    keep_freed_memory()
    output = Path(texts).with_name("predictions.jsonl")
    start = now()
    function(model, Path(texts), output, dtype, **settings)
    return {"seconds": now() - start, "rows": list(_read(output))}


def on_the_cpu(model: str, rows: str, output: str) -> dict[str, float]:
    main(["predict", model, rows, output, "--overwrite", "--device=cpu"])
    return {"resident": resident_peak() * 2**10}


def _ours(model: str, texts: Path, output: Path, dtype: str, with_onednn: bool = True) -> None:
    """Run the command with its defaults. Without `with_onednn`, its matmuls go to the same library as the peer's."""
    options = ["--overwrite", f"--dtype={dtype}", f"--max-seq-length={LONGEST_TEXT}"]
    with patch.object(cpu_kernels, "_PREFERS_ONEDNN", cpu_kernels._PREFERS_ONEDNN and with_onednn):
        main(["predict", model, str(texts), str(output), *options])


def _pipeline(model: str, texts: Path, output: Path, dtype: str, batch_size: int = 1, by_length: bool = False) -> None:
    classifier = transformers.pipeline("text-classification", model, dtype=getattr(torch, dtype), device=device())
    records = list(_read(texts))
    queue = sorted(records, key=lambda record: len(record["text"])) if by_length else records
    settings = {"batch_size": batch_size, "truncation": True, "max_length": LONGEST_TEXT}
    results = classifier((record["text"] for record in queue), **settings)
    for record, result in zip(queue, results, strict=True):
        record |= {"prediction": result["label"], "prediction_probability": result["score"]}
    output.write_text("".join(json.dumps(record) + "\n" for record in records))


def _row(contender: Contender, first: Contender) -> list[str]:
    pairs = list(zip(contender.runs[0]["rows"], first.runs[0]["rows"], strict=True))
    same = sum(own["prediction"] == other["prediction"] for own, other in pairs)
    difference = max(abs(own["prediction_probability"] - other["prediction_probability"]) for own, other in pairs)
    return [
        contender.name,
        with_spread([len(pairs) / run["seconds"] for run in contender.runs], ".1f"),
        f"{contender.seconds / first.seconds:.2f}x",
        f"{same:,} of {len(pairs):,}",
        f"{difference:.0e}",
    ]


def _classifier(name: str, folder: Path, **shape: int) -> Path:
    """Save the encoder with a random head, or with `shape`, a random model that has its tokenizer."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(name, id2label=dict(enumerate(LABELS)), **shape)
    auto = transformers.AutoModelForSequenceClassification
    (auto.from_config(config) if shape else auto.from_pretrained(name, config=config)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def _write_texts(setup: Setup, count: int) -> Path:
    """Write the data's inputs and outputs as texts, shuffled, and repeated if there are too few."""
    texts = [text for row in _read(setup.data) for text in (row["input"], row["output"]) if text.strip()]
    random.Random(0).shuffle(texts)
    path = setup.scratch / f"texts-{count}.jsonl"
    with path.open("w") as file:
        for number, text in enumerate(islice(cycle(texts), count)):
            print(json.dumps({"id": number, "text": text}), file=file)
    return path


def _read(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, filter(str.strip, file))
