"""A mixture of experts with random weights: its step against transformers', and the cost of the first pass."""

from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from benchmarks import ours
from benchmarks.harness import Contender, Setup, now, print_table, run_alone, warm_up_steps, with_spread
from benchmarks.races import Race
from benchmarks.workload import short_rows
from isotron.engine.step import Engine

SHAPE = {
    "hidden_size": 512,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 384,
}
IMPLEMENTATIONS = {"grouped_mm": (1, 2, 4), "eager": (8,)}
"""transformers' kernels, with their micro-batch sizes. `batched_mm` would copy an expert's weights for each token."""
BALANCED = "model.moe_aux_loss_coeff=0.01"


def race(setup: Setup) -> None:
    folder = _save_model(setup.scratch / "Qwen3-MoE", setup.gpt)
    race = Race(setup, "gpt_sft", str(folder), f"model.data.train_ds.file_names='{short_rows(setup, setup.gpt)}'")
    race.add_hand_picked(sizes=(4, 8, 16), tokens=(1024,))
    race.add_ours("Isotron with the balancing loss", BALANCED)
    call = partial(run_alone, "experts.balanced_run", overrides=[*race.overrides, "model.micro_batch_size=4"])
    race.enter(balanced := Contender("the same at micro-batch 4, which needs a first pass", call))
    for name, sizes in IMPLEMENTATIONS.items():
        arguments = {"kind": "gpt", "model": folder, "experts_implementation": name}
        race.add(f"Trainer, {name}", "hugging_face.train", sizes, **arguments)
    race.run()

    shares = [run["first_pass"] for run in balanced.runs]
    rows = [["its time, over that of the rest of the same steps", with_spread(shares, ".0%")]]
    print_table("The first pass", ["", "measured"], rows)


def balanced_run(overrides: list[str]) -> dict[str, Any]:
    """Also report `first_pass`, its time relative to the rest of the same steps. The machine's drift cancels out."""
    count_choices = Engine._balancing
    times = []

    def timed(*arguments: Any) -> Any:
        start = now()
        balancing = count_choices(*arguments)
        times.append(now() - start if balancing.needs_first_pass else 0)
        return balancing

    with patch.object(Engine, "_balancing", timed):
        outcome = ours.run("gpt_sft", [*overrides, BALANCED], scoring=False)
    first = sum(times[warm_up_steps() :])
    return outcome | {"first_pass": first / (outcome["seconds"] - first)}


def _save_model(folder: Path, tokenizer_name: str) -> Path:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.Qwen3MoeConfig(**SHAPE, **tokens, norm_topk_prob=True)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
