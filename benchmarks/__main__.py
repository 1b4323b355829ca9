"""Runs Isotron and its peers in turn, each time in a new process, and prints Markdown tables."""

import argparse
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import bert_tasks, costs, experts, generation, predict, prefixes, races, start_up
from benchmarks.harness import CPU_TIME, WARM_UP, Setup, hardware
from isotron.commands.console import configure_console

SUITES = {
    "gpt": races.gpt,
    "few-shot": prefixes.few_shot,
    "dpo": prefixes.dpo,
    "validation": races.validation,
    "bert": races.bert,
    "t5": races.t5,
    "experts": experts.race,
    "classify": bert_tasks.classify,
    "embed": bert_tasks.embed,
    "embed-memory": bert_tasks.embed_memory,
    "retrieval": bert_tasks.retrieval,
    "generation": generation.compare,
    "predict": predict.classify,
    "predict-memory": predict.memory,
    "costs": costs.report,
    "start-up": start_up.report,
}
NEED_GSM8K = ("few-shot", "dpo", "embed", "embed-memory", "retrieval")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("data", type=Path, help="JSONL with the fields input and output")
parser.add_argument(
    "--gsm8k", type=Path, help=f"JSONL with the fields question and answer; adds {', '.join(NEED_GSM8K)}"
)
parser.add_argument("--only", nargs="+", choices=SUITES)
parser.add_argument("--precision", choices=("32", "bf16"), help="of the races; by default bf16 where there is any")
parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
parser.add_argument("--steps", type=int, default=3, help="timed global batches in a run, after the warm-up")
parser.add_argument(
    "--warm-up", type=int, default=2, choices=range(1, 10), metavar="N", help="batches that are not timed"
)
parser.add_argument("--gpt", default="HuggingFaceTB/SmolLM2-135M", help="a Llama, by its Hub name or folder")
parser.add_argument("--bert", default="google-bert/bert-base-uncased")
parser.add_argument("--t5", default="google/flan-t5-small")
parser.add_argument("--cpu-time", action="store_true", help="for a busy machine without a GPU: one thread's CPU time")
options = vars(parser.parse_args())
os.environ[WARM_UP] = str(options.pop("warm_up"))
if options.pop("cpu_time"):
    os.environ.update({CPU_TIME: "1", "OMP_NUM_THREADS": "1"})
    torch.set_num_threads(1)
available = [name for name in SUITES if options["gsm8k"] or name not in NEED_GSM8K]
chosen = options.pop("only") or available
if not set(chosen) <= set(available):
    parser.error(f"{', '.join(NEED_GSM8K)} need --gsm8k")

configure_console()
versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "megatron-core", "transformers", "trl"))
print(hardware())
print(versions)
with tempfile.TemporaryDirectory(prefix="isotron-") as scratch:
    setup = Setup(scratch=Path(scratch), **options)
    for name in chosen:
        SUITES[name](setup)
