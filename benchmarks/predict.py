"""Compares `isotron predict` with transformers' pipeline, from a JSONL file of texts to one of predictions."""

import json
import random
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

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
from isotron.commands.main import main
from isotron.nn import cpu_kernels

LABELS = ("billing", "delivery", "refund", "other")
LONGEST_TEXT = 512
BATCH_SIZES = {"cpu": (1, 2, 4, 8), "cuda": (8, 16, 32, 64, 128)}
SORTED_BATCH_SIZES = {"cpu": (4, 8, 16), "cuda": (32, 64, 128, 256)}
ROWS = {"cpu": 350, "cuda": 20_000}
WARM_UP_ROWS = 8
MEMORY_ROWS = (5_000, 50_000)
SMALL_SHAPE = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 1, "intermediate_size": 32}


def classify(setup: Setup) -> None:
    model = _classifier(setup.bert, setup.scratch / "classifier")
    count = ROWS[device()]
    shared = {
        "model": model,
        "rows": _write_texts(setup, count),
        "warm_up": _write_texts(setup, WARM_UP_ROWS),
        "output": setup.scratch / "predictions.jsonl",
        "dtype": "bfloat16" if setup.precision == "bf16" else "float32",
    }
    ours = partial(run_alone, "predict.ours", **shared)
    theirs = partial(run_alone, "predict.pipeline", **shared)
    teams = [
        [Contender("Isotron", ours)],
        *[[Contender("Isotron with its routing to oneDNN", partial(ours, with_onednn=True))]] * ROUTES_TO_ONEDNN,
        [Contender(f"pipeline, batch size {size}", partial(theirs, batch_size=size)) for size in BATCH_SIZES[device()]],
        [
            Contender(f"pipeline on sorted rows, batch size {size}", partial(theirs, batch_size=size, by_length=True))
            for size in SORTED_BATCH_SIZES[device()]
        ],
    ]
    compete(teams, setup.rounds)
    rows = [_row(contender, teams[0][0], count) for team in teams for contender in team]
    header = ["", "rows/s", "Isotron's lead", "peak GiB", "same labels", "largest difference in probability"]
    print_table(f"Classifying {count:,} texts with {setup.bert}", header, rows)


def memory(setup: Setup) -> None:
    """Measure the peak for two sizes of file. The model is small, so that it hides no growth and takes little time."""
    model = _classifier(setup.bert, setup.scratch / "small", **SMALL_SHAPE)
    rows = []
    for count in MEMORY_ROWS:
        texts = _write_texts(setup, count)
        peak = run_alone("predict.on_the_cpu", model=model, rows=texts, output=setup.scratch / "small.csv")["resident"]
        rows.append([f"{count:,}", f"{texts.stat().st_size / 2**20:,.1f}", f"{peak:,.0f}"])
    print_table("Memory of predicting with a one-layer BERT", ["rows", "input MiB", "peak resident MiB"], rows)


def ours(model: str, rows: str, warm_up: str, output: str, dtype: str, with_onednn: bool = False) -> dict[str, Any]:
    """Time the whole command. Unless `with_onednn` is set, its matmuls go to the same library as the pipeline's."""
    cpu_kernels._PREFERS_ONEDNN &= with_onednn
    for name in (warm_up, rows):
        start = now()
        main(["predict", model, name, output, "--overwrite", f"--dtype={dtype}", f"--max-seq-length={LONGEST_TEXT}"])
    return {"seconds": now() - start, "predictions": _predictions(output)}


def on_the_cpu(model: str, rows: str, output: str) -> dict[str, float]:
    main(["predict", model, rows, output, "--overwrite", "--device=cpu"])
    return {"resident": resident_peak() * 2**10}


def pipeline(
    model: str, rows: str, warm_up: str, output: str, dtype: str, batch_size: int, by_length: bool = False
) -> dict[str, Any]:
    """Time the same work: load the model, read the records, classify their texts, and write them in their order."""
    for name in (warm_up, rows):
        start = now()
        classifier = transformers.pipeline("text-classification", model, dtype=getattr(torch, dtype), device=device())
        records = list(_read(Path(name)))
        queue = sorted(records, key=lambda record: len(record["text"])) if by_length else records
        texts = (record["text"] for record in queue)
        results = classifier(texts, batch_size=batch_size, truncation=True, max_length=LONGEST_TEXT)
        for record, result in zip(queue, results, strict=True):
            record |= {"prediction": result["label"], "prediction_probability": result["score"]}
        Path(output).write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"seconds": now() - start, "predictions": _predictions(output)}


def _row(contender: Contender, first: Contender, count: int) -> list[str]:
    pairs = list(zip(contender.runs[0]["predictions"], first.runs[0]["predictions"], strict=True))
    return [
        contender.name,
        with_spread([count / run["seconds"] for run in contender.runs], ".1f"),
        f"{contender.seconds / first.seconds:.2f}x",
        f"{max(run['peak'] for run in contender.runs):.2f}",
        f"{sum(own[0] == other[0] for own, other in pairs):,} of {count:,}",
        f"{max(abs(own[1] - other[1]) for own, other in pairs):.0e}",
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


def _predictions(path: str) -> list[tuple[str, float]]:
    return [(row["prediction"], row["prediction_probability"]) for row in _read(Path(path))]


def _read(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, filter(str.strip, file))
