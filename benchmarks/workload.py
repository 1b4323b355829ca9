"""Writes out a job's batches, so that Isotron's peers train on exactly the same ones."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.harness import Setup, device, now
from benchmarks.ours import open_model
from isotron.data.samples import LANGUAGE_MODELLING, NO_LABEL, SENTENCE_ORDER, Sample

GLOBAL_BATCH = 16
LONGEST_ROW = 512


@dataclass(frozen=True)
class Workload:
    rows: Path
    """A JSON file of the samples, with transformers' field names."""
    dtype: torch.dtype
    tokens: int
    """The number of tokens in the timed batches, without padding."""
    forward_flops: int
    """The FLOPs of those batches' linear layers, with the output layer at supervised positions only."""

    @classmethod
    def of(cls, setup: Setup, recipe: str, overrides: list[str], scoring: bool = False) -> "Workload":
        model = open_model(recipe, overrides)
        batches = iter(model._runtime.data.evaluation("validation") if scoring else model._runtime.data.training)
        samples = [sample for _, batch in zip(range(setup.batches), batches, strict=False) for sample in batch.samples]
        if len(samples) < (needed := setup.batches * GLOBAL_BATCH):
            raise SystemExit(f"{setup.data} gives {len(samples)} samples, but --steps {setup.steps} needs {needed}.")
        path = setup.scratch / "samples.json"
        timed = samples[-setup.steps * GLOBAL_BATCH :]
        path.write_text(json.dumps([for_transformers(sample) for sample in samples]))
        shapes = {shard.name: shard.whole_shape for shard in model._runtime.engine.shards}
        matrices = {name: shape.numel() for name, shape in shapes.items() if len(shape) == 2}
        for name, shape in shapes.items():
            if len(shape) == 3:  # A token passes only its chosen experts.
                matrices[name] = model._spec.architecture.moe_router_topk * shape[1:].numel()
        flops = sum(2 * size * _positions_through(name, each) for name, size in matrices.items() for each in timed)
        return cls(path, model._run.world.cluster.dtype, sum(sample.num_tokens for sample in timed), flops)


def short_rows(setup: Setup, model: str) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(model)
    path = setup.scratch / "short.jsonl"
    rows = [json.loads(line) for line in setup.data.read_text().splitlines() if line.strip()]
    fitting = [
        row for row in rows if len(tokenizer.encode(f"{row['input']} {row['output']}", verbose=False)) < LONGEST_ROW
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in fitting))
    return path


@torch.no_grad()
def matrix_rate(dtype: torch.dtype) -> float:
    """Measure the best FLOP/s that torch's matmul reaches here."""
    size = 8192 if device() == "cuda" else 1024
    left, right = torch.randn(2, size, size, dtype=dtype, device=device())
    times = []
    for _ in range(40):
        start = now()
        torch.mm(left, right)
        times.append(now() - start)
    return 2 * size**3 / min(times)


def _positions_through(weight_name: str, sample: Sample) -> int:
    if "word_embeddings" in weight_name or "lm_head" in weight_name:  # As large as the output layer, tied or not.
        return sample.supervised(LANGUAGE_MODELLING)
    if ".layers." not in weight_name:
        return 0
    reads_source = sample.source is not None and (weight_name.startswith("encoder") or "linear_kv" in weight_name)
    return len(sample.source if reads_source else sample.tokens)


def for_transformers(sample: Sample) -> dict[str, Any]:
    tokens = sample.tokens.tolist()
    labels = sample.labels[LANGUAGE_MODELLING].tolist()
    if sample.source is not None:
        return {"input_ids": sample.source.tolist(), "labels": labels}
    if sample.token_types is not None:
        order = int(sample.labels[SENTENCE_ORDER][0])
        types = sample.token_types.tolist()
        return {"input_ids": tokens, "labels": labels, "token_type_ids": types, "next_sentence_label": order}
    return {"input_ids": [*tokens, max(labels[-1], 0)], "labels": [NO_LABEL, *labels]}
