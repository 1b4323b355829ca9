"""Compares classification with transformers' Trainer, and embedding with sentence-transformers' cached loss."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

import isotron
from benchmarks import hugging_face
from benchmarks.harness import Contender, Setup, as_source, compete, device, print_table, run_alone, with_spread
from benchmarks.ours import open_model
from benchmarks.races import ROUTES_TO_ONEDNN, hand_picked
from isotron.commands.main import main
from isotron.models import MegatronBertModel

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFY_BATCH = 32
EMBED_BATCH = 256
LONGEST_TEXT = 256
HELD_OUT = 319

Contenders = Mapping[str, Callable[[], dict[str, Any]]]


def classify(setup: Setup) -> None:
    """Time a classifier that predicts whether a prompt's answer is long. Both sides have the model's dropout of 0.1."""
    records = _read(setup.data)
    middle = median(len(row["output"]) for row in records)
    labelled = [{"text": row["input"], "label": int(len(row["output"]) > middle)} for row in records]
    rows = _write(setup.scratch / "classes.jsonl", labelled, setup.batches * CLASSIFY_BATCH)
    overrides = _overrides(setup, setup.bert, rows, CLASSIFY_BATCH, setup.batches)
    shared = {"model": setup.bert, "rows": rows, "global_batch": CLASSIFY_BATCH, "bf16": _is_bf16(overrides)}
    peers = {
        f"Trainer, micro-batch {size}": partial(run_alone, "bert_tasks.trainer", micro_batch=size, **shared)
        for size in ((8, 32) if device() == "cuda" else (1, 2, 4))  # On a CPU, padding soon outweighs a larger size.
    }
    ours = _our_defaults("bert_classify", overrides)
    ours.append(hand_picked(partial(_ours, "bert_classify", overrides), sizes=(4, 8, 16, 32), tokens=(512,)))
    _race(setup, f"Classifying with {setup.bert}", CLASSIFY_BATCH, ours, peers)


def embed(setup: Setup) -> None:
    rows = _write(setup.scratch / "pairs.jsonl", _pairs(setup), setup.batches * EMBED_BATCH)
    overrides = _overrides(setup, EMBEDDER, rows, EMBED_BATCH, setup.batches)
    shared = {"rows": rows, "bf16": _is_bf16(overrides)}
    peers = {
        f"sentence-transformers, mini-batch {size}": partial(run_alone, "bert_tasks.cached", mini_batch=size, **shared)
        for size in (8, 32)
    }
    _race(setup, f"Embedding with {EMBEDDER}", EMBED_BATCH, _our_defaults("bert_embed", overrides), peers)


def embed_memory(setup: Setup) -> None:
    """Compare the memory of a large and a small batch, after equally many steps and equally many records.

    Two steps are the minimum, because only the second holds both the optimizer's moments and activations.
    On a CPU, the heap and oneDNN's kernels also grow with each new length of micro-batch, whatever the batch.
    """
    runs = [(EMBED_BATCH, 2), (EMBED_BATCH, 20), (10 * EMBED_BATCH, 2)]
    peaks = []
    for size, steps in runs:
        rows = _write(setup.scratch / "pairs.jsonl", _pairs(setup), size * steps)
        peaks.append(_ours("bert_embed", _overrides(setup, EMBEDDER, rows, size, steps))()["peak"])
    table = [
        [f"{size:,}", str(steps), f"{size * steps:,}", f"{peak:.2f}", f"{peaks[-1] / peak - 1:+.0%}"]
        for (size, steps), peak in zip(runs, peaks, strict=True)
    ]
    headers = ["global batch", "steps", "records", "peak GiB", "the last row against it"]
    print_table(f"Memory of embedding with {EMBEDDER}", headers, table)


def retrieval(setup: Setup) -> None:
    """Tunes the embedder to find GSM8K's answers, and scores the export in sentence-transformers."""
    from sentence_transformers import SentenceTransformer

    pairs = _pairs(setup)
    held_out = pairs[-HELD_OUT:]
    training = _write(setup.scratch / "train.jsonl", pairs, len(pairs) - HELD_OUT)
    validation = _write(setup.scratch / "validation.jsonl", held_out, HELD_OUT)
    run = setup.scratch / "retrieval"
    overrides = [
        *(f"model.restore_from_path={as_source(EMBEDDER)}", "model.global_batch_size=64", "trainer.max_epochs=2"),
        *(f"model.data.train_ds.file_names='{training}'", f"model.data.validation_ds.file_names='{validation}'"),
        *(f"exp_manager.explicit_log_dir='{run}'", "trainer.enable_progress_bar=false"),
        *([f"trainer.precision={setup.precision}"] if setup.precision else []),
    ]
    config = isotron.load_recipe("bert_embed", overrides)
    lightning = isotron.build_trainer(config)
    lightning.fit(MegatronBertModel(config.model, lightning))
    main(["export", str(run / "model"), str(run / "export")])

    names = ["val_recall_at_1", "val_recall_at_10", "val_mrr"]
    first, *_, last = (row for row in _read(run / "metrics.jsonl") if names[0] in row)
    exported = SentenceTransformer(str(run / "export"))
    queries, documents = (
        exported.encode([row[key] for row in held_out], convert_to_tensor=True) for key in held_out[0]
    )
    cosines = queries @ documents.T
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(1).double()
    figures = {
        "before": [first[name] for name in names],
        "after": [last[name] for name in names],
        "its export, in sentence-transformers": [each.double().mean() for each in (ranks <= 1, ranks <= 10, 1 / ranks)],
    }
    rows = [[name, *(f"{value:.3f}" for value in values)] for name, values in figures.items()]
    print_table(f"{EMBEDDER} on {HELD_OUT} held-out answers", ["", "recall at 1", "recall at 10", "MRR"], rows)


def trainer(model: str, rows: str, **settings: Any) -> dict[str, float]:
    """Time transformers' Trainer, on texts that are tokenized beforehand and padded per micro-batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(model, dtype="float32")
    samples = [
        {"input_ids": tokenizer.encode(row["text"], truncation=True, max_length=LONGEST_TEXT), "labels": row["label"]}
        for row in _read(Path(rows))
    ]
    config = transformers.TrainingArguments(**hugging_face.arguments(**settings))
    return hugging_face.timed(transformers.Trainer(network, config, hugging_face.padded, samples))


def cached(rows: str, mini_batch: int, bf16: bool) -> dict[str, float]:
    import datasets
    import sentence_transformers
    from sentence_transformers.losses import CachedMultipleNegativesRankingLoss

    network = sentence_transformers.SentenceTransformer(EMBEDDER)
    config = sentence_transformers.SentenceTransformerTrainingArguments(
        **hugging_face.arguments(EMBED_BATCH, EMBED_BATCH, bf16)
    )
    loss = CachedMultipleNegativesRankingLoss(network, mini_batch_size=mini_batch)
    data = datasets.Dataset.from_list(_read(Path(rows)))
    return hugging_face.timed(sentence_transformers.SentenceTransformerTrainer(network, config, data, loss=loss))


def _race(setup: Setup, title: str, batch: int, ours: list[list[Contender]], peers: Contenders) -> None:
    teams = [*ours, [Contender(name, call) for name, call in peers.items()]]
    compete(teams, setup.rounds)
    rows = [
        [
            contender.name,
            with_spread([setup.steps * batch / run["seconds"] for run in contender.runs], ".1f"),
            f"{contender.seconds / teams[0][0].seconds:.2f}x",
            f"{max(run['peak'] for run in contender.runs):.2f}",
        ]
        for team in teams
        for contender in team
    ]
    print_table(f"{title}, {batch} records a step", ["", "records/s", "Isotron's lead", "peak GiB"], rows)


def _ours(recipe: str, overrides: list[str], *keys: str, **arguments: Any) -> Callable[[], dict[str, Any]]:
    return partial(run_alone, "ours.run", recipe=recipe, overrides=[*overrides, *keys], scoring=False, **arguments)


def _our_defaults(recipe: str, overrides: list[str]) -> list[list[Contender]]:
    routed = [Contender("Isotron with its routing to oneDNN", _ours(recipe, overrides, with_onednn=True))]
    return [[Contender("Isotron", _ours(recipe, overrides))], *[routed] * ROUTES_TO_ONEDNN]


def _overrides(setup: Setup, model: str, rows: Path, batch: int, steps: int) -> list[str]:
    return [
        *(f"model.restore_from_path='{as_source(model)}'", f"model.global_batch_size={batch}"),
        *(f"model.data.train_ds.file_names='{rows}'", "model.data.train_ds.shuffle=false"),
        *(f"model.data.train_ds.max_seq_length={LONGEST_TEXT}", f"trainer.max_steps={steps}"),
        *([f"trainer.precision={setup.precision}"] if setup.precision else []),
    ]


def _is_bf16(overrides: Sequence[str]) -> bool:
    precision = [each for each in overrides if each.startswith("trainer.precision")]
    return open_model("bert_embed", precision)._run.world.cluster.dtype == torch.bfloat16


def _pairs(setup: Setup) -> list[dict[str, str]]:
    """Pair the first half of each question with its answer."""
    assert setup.gsm8k is not None
    pairs = []
    for row in _read(setup.gsm8k):
        words = row["question"].split()
        pairs.append({"query": " ".join(words[: len(words) // 2]), "pos_doc": row["answer"]})
    return pairs


def _read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def _write(path: Path, rows: Sequence[Mapping[str, Any]], count: int) -> Path:
    """Write the rows, repeating them if there are too few."""
    path.write_text("".join(json.dumps(row) + "\n" for row in islice(cycle(rows), count)))
    return path
