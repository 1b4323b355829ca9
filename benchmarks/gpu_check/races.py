"""Isotron against transformers' `Trainer` and stock megatron-core, on the same random weights and the same batches."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.report import Section, collect
from benchmarks.harness import device

TITLES = {
    "fine-tuning": "Fine-tuning on uneven lengths",
    "pretraining": "Pretraining on whole windows",
    "pretraining-dropout": "Pretraining with a dropout of 0.1",
    "experts": "Fine-tuning a mixture of experts on uneven lengths",
}
OURS = "Isotron"
CHOSEN = 0
"""In place of a micro-batch size, it stands for the job's own choice."""
BALANCED = "Isotron with the balancing loss"
TRAINER = "Trainer"
EAGER = "Trainer with eager experts"
STOCK = "stock megatron-core"
LEADS = {
    "fine-tuning": {TRAINER: 2.0, STOCK: 1.5},
    "pretraining": {STOCK: 1.0},
    "pretraining-dropout": {STOCK: 1.0},
    "experts": {},
}
"""The targets for an H100: Isotron's lead, which in fine-tuning must come in no more memory."""
PRETRAINING_SHARE = 0.45
FIRST_PASS_COST = 0.35


@dataclass(frozen=True)
class Size:
    name: str
    llama: dict[str, int]
    experts: dict[str, int]
    """What makes a Qwen3-MoE of the Llama, for the race of experts."""
    window: int
    global_batch: dict[str, int]
    micro_batches: dict[str, dict[str, tuple[int, ...]]]
    """For each race, the sizes that each contender tries. Packed micro-batches have no padding, so they go higher."""
    steps: int
    """Timed ones, after one to warm up."""


def _llama(vocabulary: int, hidden: int, layers: int, heads: int, groups: int) -> dict[str, int]:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": 4 * hidden}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": groups}


SIZES = {
    "1b": Size(
        name="Llama 3.2 1B's shape",
        llama=_llama(128256, 2048, 16, 32, 8),
        experts={"num_hidden_layers": 6, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768},
        window=4096,
        global_batch={"fine-tuning": 64, "pretraining": 8, "pretraining-dropout": 8, "experts": 64},
        micro_batches={
            "fine-tuning": {OURS: (CHOSEN, 16, 32, 64), TRAINER: (2, 4, 8, 16), STOCK: (2, 4, 8, 16)},
            "pretraining": {OURS: (CHOSEN, 1, 2, 4), TRAINER: (1, 2), STOCK: (1, 2)},
            "pretraining-dropout": {OURS: (CHOSEN,), STOCK: (1, 2)},
            "experts": {OURS: (CHOSEN, 32), BALANCED: (32, 64), TRAINER: (4, 8, 16), EAGER: (8,)},
        },
        steps=3,
    ),
    "small": Size(
        name="a small Llama",
        llama=_llama(2048, 128, 2, 4, 2),
        experts={"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
        window=1024,
        global_batch={"fine-tuning": 16, "pretraining": 2, "pretraining-dropout": 2, "experts": 16},
        micro_batches={
            "fine-tuning": {OURS: (CHOSEN, 4), TRAINER: (2, 8), STOCK: (2, 8)},
            "pretraining": {OURS: (CHOSEN, 1), TRAINER: (1, 2), STOCK: (1, 2)},
            "pretraining-dropout": {OURS: (CHOSEN,), STOCK: (1,)},
            "experts": {OURS: (CHOSEN, 4), BALANCED: (4, 16), TRAINER: (2, 8), EAGER: (2, 8)},
        },
        steps=3,
    ),
}


def race(name: str, size: Size, scratch: Path) -> Section:
    header = ["", "micro-batch", "tokens/s", "peak GiB", "of the matrix rate"]
    has_experts = name == "experts"
    section = Section(f"{TITLES[name]}, {'as wide as' if has_experts else 'with'} {size.name}", header)
    shape = size.llama | size.experts if has_experts else size.llama
    arguments = {"shape": shape, "window": size.window, "global_batch": size.global_batch[name]}
    work, *crashes = collect("gpu_check.contenders.prepare", race=name, folder=scratch, steps=size.steps, **arguments)
    if errors := [row["error"] for row in (work, *crashes) if "error" in row]:
        section.failures["Preparing the race"] = errors[0]
        return section

    finished: dict[str, list[dict[str, Any]]] = {}
    for contender, sizes in size.micro_batches[name].items():
        for run in collect("gpu_check.contenders.sweep", contender=contender, sizes=sizes, work=work):
            if "error" in run:
                section.failures[f"{contender}, {run['name']},"] = run["error"]
            elif run["seconds"] is None:
                section.rows.append([contender, run["name"], "out of memory", "", ""])
            else:
                speed = work["tokens"] / run["seconds"]
                share = work["flops"] / run["seconds"] / work["matrix_rate"]
                section.rows.append([contender, run["name"], f"{speed:,.0f}", f"{run['peak']:.1f}", f"{share:.0%}"])
                finished.setdefault(contender, []).append(run | {"share": share})
    section.notes.append(
        f"{size.steps} timed steps of {size.global_batch[name]} samples in {work['precision']}, "
        f"{work['tokens']:,} real tokens in all. The matrix rate is {work['matrix_rate'] / 1e12:,.2f} TFLOP/s."
    )
    if OURS in finished:
        section.notes.append(f"Isotron's fused kernels: {', '.join(finished[OURS][0]['kernels']) or 'none'}.")
        section.notes.append("\n".join(f"- {line}" for line in _standings(name, size, finished)))
    return section


def _standings(name: str, size: Size, finished: dict[str, list[dict[str, Any]]]) -> list[str]:
    def against(target: float | None, value: float, form: str) -> str:
        if target is None or device() != "cuda" or size is not SIZES["1b"]:
            return ""
        return f" The target on an H100 is {target:{form}}: {'met' if value >= target else 'MISSED'}."

    best = {contender: min(runs, key=lambda run: run["seconds"]) for contender, runs in finished.items()}
    ours = best.pop(OURS)
    lines = _first_pass_cost(finished) if best.pop(BALANCED, None) else []
    for peer, theirs in best.items():
        lead = theirs["seconds"] / ours["seconds"]
        line = f"Isotron is {lead:.2f} times as fast as {peer}, each at its best."
        if name == "fine-tuning":
            frugal = [run["seconds"] for run in finished[OURS] if run["peak"] <= theirs["peak"]]
            lead = theirs["seconds"] / min(frugal) if frugal else 0
            line += f" In no more memory, {lead:.2f} times." if frugal else " It always took more memory."
        lines.append(line + against(LEADS[name].get(peer), lead, ".1f"))
    target = PRETRAINING_SHARE if name == "pretraining" else None
    return [*lines, f"Isotron reaches {ours['share']:.0%} of the matrix rate.{against(target, ours['share'], '.0%')}"]


def _first_pass_cost(finished: dict[str, list[dict[str, Any]]]) -> list[str]:
    return [
        f"At micro-batch {run['name']}, the first pass adds {run['first_pass']:.0%} to the rest of its steps. "
        f"The target is under {FIRST_PASS_COST:.0%}: {'met' if run['first_pass'] < FIRST_PASS_COST else 'MISSED'}."
        for run in finished[BALANCED]
        if run["first_pass"]
    ]
