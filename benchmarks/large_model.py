"""Memory and pauses with a model of a billion parameters: `python -m benchmarks.large_model SCRATCH_FOLDER`.

It needs Linux, about 20 GiB of memory and 35 GiB of disk. Each figure is from a process of its own.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from lightning.pytorch import Callback

import isotron
from isotron.allocator import keep_freed_memory
from isotron.commands.launch.ranks import run_on_ranks
from isotron.commands.main import main as command
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.models import MegatronGPTModel

# Llama 3.2 1B's shape. Its embedding alone is over a fifth of it.
_SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
_LARGE = {**_SHAPE, "num_hidden_layers": 16, "vocab_size": 128256, "tie_word_embeddings": True}
# 1.04B parameters, whose training fits in about 19 GiB.
_TRAINED = {**_SHAPE, "num_hidden_layers": 16, "vocab_size": 16384, "tie_word_embeddings": False}
_JOB = ["trainer.limit_val_batches=0", "trainer.enable_progress_bar=false", "model.global_batch_size=2"]
_SPLIT = ["model.tensor_model_parallel_size=2", "model.pipeline_model_parallel_size=2", "model.micro_batch_size=1"]
_GIB = 2**30


def _status(name: str) -> float:
    found = re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / _GIB


def _take_peak() -> float:
    """Return the peak resident memory since the last call."""
    peak = _status("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def _write_model(folder: str, purpose: str) -> None:
    config = transformers.LlamaConfig(**{"export": _LARGE, "training": _TRAINED}[purpose])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    byte_tokenizer().backend.save_pretrained(folder)
    print(json.dumps(model.num_parameters()))


def _export(*arguments: str) -> None:
    MegatronGPTModel({})  # With the libraries that any export imports.
    idle = _status("VmRSS")
    _take_peak()
    command(["export", *arguments])
    print(json.dumps(_take_peak() - idle))


class _Phases(Callback):
    """A callback that measures each phase. Step 2 is pure training: the moments exist, and no checkpoint yet."""

    def __init__(self) -> None:
        self.peaks: dict[str, float] = {}

    def on_train_start(self, *args: Any) -> None:
        self.peaks["loading"] = _take_peak()

    def on_train_batch_end(self, *args: Any) -> None:
        self.peaks["training"] = max(self.peaks.get("training", 0), _take_peak())


def _phases_of_a_rank(results: str, *overrides: str) -> None:
    keep_freed_memory()
    cfg = isotron.load_recipe("gpt_sft", [*_JOB, *_SPLIT, *overrides])
    trainer = isotron.build_trainer(cfg, callbacks=[phases := _Phases()])
    _take_peak()
    trainer.fit(MegatronGPTModel(cfg.model, trainer))
    Path(f"{results}-{trainer.global_rank}.json").write_text(json.dumps(phases.peaks | {"saving": _take_peak()}))


def _phases(results: str, *overrides: str) -> None:
    run_on_ranks(_phases_of_a_rank, 4, results, *overrides)
    print(json.dumps([json.loads(Path(f"{results}-{rank}.json").read_text()) for rank in range(4)]))


def _pause(*overrides: str) -> None:
    """Measure the extra time of the two steps around a checkpoint. This also runs with earlier releases."""
    cfg = isotron.load_recipe("gpt_sft", [*_JOB, "trainer.max_steps=26", "trainer.val_check_interval=6", *overrides])
    trainer = isotron.build_trainer(cfg)
    model = MegatronGPTModel(cfg.model, trainer)
    starts: list[float] = []
    # Patch the instance: a custom callback or subclass might change the weights, so it would have to wait.
    model.on_train_batch_start = lambda *args: starts.append(time.perf_counter())
    trainer.fit(model)
    pairs = [later - earlier for earlier, later in zip(starts, starts[2:], strict=False)]
    usual = median(pairs[3::6])
    print(json.dumps({"step": usual / 2, "pause": median(pairs[5::6]) - usual}))


_PARTS: dict[str, Callable[..., None]] = {"model": _write_model, "export": _export, "phases": _phases, "pause": _pause}


def _measured(part: str, *arguments: object) -> Any:
    launch = [sys.executable, "-m", "benchmarks.large_model", "--part", part, *map(str, arguments)]
    return json.loads(subprocess.run(launch, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


def _report_phases(title: str, scratch: Path, *overrides: str) -> None:
    for rank, peaks in enumerate(_measured("phases", scratch / "peaks", *overrides)):
        ratios = ", ".join(f"{name} {peaks[name] / peaks['training'] - 1:+.1%}" for name in ("loading", "saving"))
        print(f"{title}, rank {rank}: {peaks['training']:.2f} GiB in training; {ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arguments", nargs="+", metavar="SCRATCH_FOLDER")
    parser.add_argument("--part", choices=_PARTS, help=argparse.SUPPRESS)
    parser.add_argument("--only", choices=["export", "ranks", "pause"])
    options = parser.parse_args()
    if options.part:
        _PARTS[options.part](*options.arguments)
        return
    scratch = Path(options.arguments[0])
    scratch.mkdir(parents=True)
    source = scratch / "source"
    try:
        if options.only in (None, "export"):
            size = 4 * _measured("model", source, "export") / _GIB
            for title, arguments in {
                "Hugging Face to saved": [source, scratch / "saved", "--format=isotron"],
                "saved to bf16": [scratch / "saved", scratch / "exported", "--dtype=bfloat16"],
            }.items():
                peak = _measured("export", "--", *arguments)
                print(f"Export, {title}: {peak:.2f} GiB over idle, {peak / size:.1%} of its {size:.2f} GiB in fp32")
            for folder in list(scratch.iterdir()):
                shutil.rmtree(folder)
        if options.only in (None, "ranks"):
            _measured("model", source, "training")
            job = [f"model.restore_from_path={source}", f"exp_manager.explicit_log_dir={scratch / 'run'}"]
            kinds = {
                "fp32": ["trainer.precision=32"],
                "LoRA on QKV in bf16": [
                    "trainer.precision=bf16",
                    "model.peft.peft_scheme=lora",
                    "model.peft.lora_tuning.target_modules=[attention_qkv]",
                ],
            }
            for name, keys in kinds.items():
                _report_phases(f"TP2 x PP2, {name}", scratch, *job, *keys, "trainer.max_steps=2")
                _report_phases(f"TP2 x PP2, {name}, resumed", scratch, *job, *keys, "trainer.max_steps=4")
                shutil.rmtree(scratch / "run")
        if options.only in (None, "pause"):
            shape = ["model.num_layers=12", "model.hidden_size=768", "model.num_attention_heads=12"]
            job = [*shape, "model.global_batch_size=16", "trainer.precision=32"]
            seconds = _measured("pause", *job, f"exp_manager.explicit_log_dir={scratch / 'pause'}")
            print(
                f"A checkpoint of 85M parameters costs {seconds['pause']:.2f} s; a step takes {seconds['step']:.2f} s"
            )
    finally:
        shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
