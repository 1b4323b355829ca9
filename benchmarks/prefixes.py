"""Races on batches that repeat themselves: few-shot prompts, and preference pairs. Both are made from GSM8K."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from transformers import AutoTokenizer

from benchmarks.harness import Setup, print_table
from benchmarks.races import Race
from benchmarks.workload import GLOBAL_BATCH
from isotron.training.callbacks.probe import relative_error

SHOTS = 4
APART = "model.data.share_prefixes=false"


def few_shot(setup: Setup) -> None:
    """Race on few-shot prompts. The weights are not updated, so that the contenders' last steps can be compared."""
    rows = _problems(setup)
    examples = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows[:SHOTS])

    records = [
        {"input": f"{examples}Question: {row['question']}\nAnswer:", "output": row["answer"]} for row in rows[SHOTS:]
    ]
    data = _in_order(setup, records)
    as_trl = ["model.loss.reduction=per_token", "model.optim.lr=0", "model.data.train_ds.max_seq_length=2048"]
    shared, apart = (setup.scratch / f"{name}.safetensors" for name in ("shared", "apart"))
    race = Race(setup, "gpt_sft", setup.gpt, *data, *as_trl, gradient_file=shared)
    race.add_hand_picked(sizes=(4, 8, 16), tokens=(2048,))
    race.add_ours("Isotron without sharing", APART, gradient_file=apart)
    race.add("TRL", "hugging_face.sft", (1, 2), model=setup.gpt, learning_rate=0.0)
    race.run("Four-shot fine-tuning of")

    last_steps = [
        [each.name, *(f"{each.runs[0][key]:.6f}" for key in ("loss", "grad_norm"))] for each in race.contenders
    ]
    print_table("The last step", ["", "loss", "gradient norm"], last_steps)
    print(f"\nSharing changes the whole gradient by {relative_error(load_file(shared), load_file(apart)):.1e}.")


def dpo(setup: Setup) -> None:
    """Race on pairs that reject another problem's answer. The question and both answers are cut to one length."""
    tokenizer = AutoTokenizer.from_pretrained(setup.gpt)
    rows = _problems(setup)[: 2 * setup.batches * GLOBAL_BATCH]
    pairs = []
    for own, other in zip(rows[::2], rows[1::2], strict=True):
        parts = [tokenizer.encode(text) for text in (own["question"], f" {own['answer']}", f" {other['answer']}")]
        texts = [tokenizer.decode(ids[: min(map(len, parts))]) for ids in parts]
        pairs.append(dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)))
    race = Race(setup, "gpt_dpo", setup.gpt, *_in_order(setup, pairs))
    race.add_ours("Isotron without sharing", APART)
    race.add("TRL's DPOTrainer", "hugging_face.dpo", (1, 2, 4), model=setup.gpt, pairs=_records_file(setup))
    race.run("DPO of")


def _problems(setup: Setup) -> list[dict[str, str]]:
    assert setup.gsm8k is not None
    return [json.loads(line) for line in setup.gsm8k.read_text().splitlines()]


def _in_order(setup: Setup, records: list[dict[str, Any]]) -> list[str]:
    """Write the rows, and return the overrides that train on them in order."""
    path = _records_file(setup)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return [f"model.data.train_ds.file_names='{path}'", "model.data.train_ds.shuffle=false"]


def _records_file(setup: Setup) -> Path:
    return setup.scratch / "gsm8k.jsonl"
