"""Compares the peak memory that `isotron plan` predicts with the peak that the same job reaches in training."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import device, hardware, peak_memory, print_table, run_alone

TOLERANCE = 0.15

_LLAMA = [
    "model.position_embedding_type=rope",
    "model.normalization=rmsnorm",
    "model.activation=swiglu",
    "model.bias=false",
    "model.num_query_groups=4",
]
_FP32 = "trainer.precision=32"
_BF16 = "trainer.precision=bf16"
_RECOMPUTE = "model.activations_checkpoint_granularity=full"


def jobs(folder: Path, scale: float = 1, several_ranks: bool = True) -> dict[str, list[str]]:
    """Each job's recipe and overrides. `scale` multiplies the models' widths and the samples' lengths."""

    def stack(layers: int, width: int, prefix: str = "model") -> list[str]:
        heads = 8 * max(int(scale), 1)
        sizes = {"num_layers": layers, "hidden_size": int(width * scale), "num_attention_heads": heads}
        return [f"{prefix}.{key}={size}" for key, size in sizes.items()]

    def records(keys: list[str], longest: int) -> list[str]:
        longest = int(longest * scale)
        path = write_records(folder / f"{keys[-1]}-{longest}.jsonl", keys, longest)
        return [f"model.data.train_ds.file_names=[{path}]", f"model.data.train_ds.max_seq_length={longest}"]

    def windows(length: int) -> list[str]:
        return [f"model.data.seq_length={int(length * scale)}"]

    def on_two_ranks(*overrides: str) -> list[str]:
        return ["trainer.devices=2", *overrides] if several_ranks else []

    llama = [*_LLAMA, "model.vocab_size=32000"]
    answers = ["input", "output"]
    pairs = ["prompt", "chosen", "rejected"]
    lora = ["model.peft.peft_scheme=lora", "model.peft.lora_tuning.target_modules=[all]"]
    stages = on_two_ranks("model.pipeline_model_parallel_size=2")
    shards = on_two_ranks("model.tensor_model_parallel_size=2", "model.sequence_parallel=true")
    replicas = on_two_ranks("model.optim.name=distributed_fused_adam")
    t5 = [*stack(4, 512, "model.encoder"), *stack(4, 512, "model.decoder"), "model.vocab_size=32000"]
    experts = [*llama, *stack(4, 512), "model.num_moe_experts=8", f"model.moe_ffn_hidden_size={int(512 * scale)}"]
    experts += ["model.moe_layer_freq=[0,1,1,1]", f"model.moe_shared_expert_intermediate_size={int(512 * scale)}"]
    experts += ["model.moe_router_topk=4", "model.moe_aux_loss_coeff=0.01"]
    shared_out = [*on_two_ranks("model.expert_model_parallel_size=2"), *replicas]
    gemma = [*llama, "model.sublayer_norms=both", "model.layernorm_zero_centered_gamma=true"]
    gemma += ["model.attn_logit_softcapping=50", "model.window_size=128", "model.window_attn_skip_freq=2"]
    return {
        "Llama, fine-tuning, fp32": ["gpt_sft", *llama, *stack(8, 512), *records(answers, 512), _FP32],
        "Llama, LoRA, long, bf16": ["gpt_sft", *llama, *stack(8, 768), *records(answers, 1024), *lora, _BF16],
        "Llama, DPO, recompute, bf16": ["gpt_dpo", *llama, *stack(6, 768), *records(pairs, 256), _RECOMPUTE, _BF16],
        f"GPT, dropout, fp32{', PP2' * several_ranks}": [
            *("gpt_pretrain", "model.hidden_dropout=0.1", "model.attention_dropout=0.1"),
            *(*stack(8, 512), *windows(384), *stages, _FP32),
        ],
        f"BERT, bf16{', TP2' * several_ranks}": ["bert_pretrain", *stack(8, 768), *windows(256), *shards, _BF16],
        f"T5, fp32{', DP2, distributed Adam' * several_ranks}": ["t5_pretrain", *t5, *windows(256), *replicas, _FP32],
        "Experts, fine-tuning, fp32": ["gpt_sft", *experts, *records(answers, 512), _FP32],
        f"Experts, bf16{', EP2, distributed Adam' * several_ranks}": [
            "gpt_sft",
            *experts,
            *records(answers, 512),
            *shared_out,
            _BF16,
        ],
        "Gemma 2's layers, fp32": ["gpt_sft", *gemma, *stack(6, 512), *records(answers, 512), _FP32],
    }


def write_records(path: Path, keys: list[str], longest: int) -> Path:
    """Write records of uneven lengths. The byte-level tokenizer makes a token of each letter."""
    rng = random.Random(0)

    def text() -> str:
        return "".join(rng.choices("abcdefgh ", k=rng.randint(longest // 8, longest // 2 - 4)))

    path.write_text("".join(json.dumps({key: text() for key in keys}) + "\n" for _ in range(64)))
    return path


def compare(job: list[str], steps: int = 4, saves: bool = True) -> tuple[float, float]:
    """Return the largest rank's planned and measured peak, in GiB. Without `saves`, only training counts."""
    recipe, *overrides = job
    with tempfile.TemporaryDirectory(prefix="isotron-") as scratch:
        folder = Path(scratch)
        overrides += [f"trainer.max_steps={steps}", f"exp_manager.explicit_log_dir={folder / 'run'}"]
        overrides += ["trainer.limit_val_batches=1", f"exp_manager.create_checkpoint_callback={saves}"]
        plan_file = folder / "plan.json"
        command = [sys.executable, "-m", "isotron", "plan", "--config-name", recipe, *overrides]
        result = subprocess.run([*command, f"plan_file={plan_file}"], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"isotron plan failed:\n{result.stderr[-3000:]}")
        planned = json.loads(plan_file.read_text())["layouts"][0]["peak_bytes"] / 2**30
        return planned, run_alone("plan_accuracy.measure", recipe=recipe, overrides=overrides, folder=folder)["peak"]


def measure(recipe: str, overrides: list[str], folder: str) -> dict[str, Any]:
    """Runs the job as `isotron train` does. A job without checkpoints leaves out the final save too."""
    from isotron.allocator import keep_freed_memory
    from isotron.commands.main import collect_garbage_rarely

    collect_garbage_rarely()
    keep_freed_memory()
    from isotron import load_recipe
    from isotron.commands.launch.jobs import launch
    from isotron.configs.job import parse_job

    launch(parse_job(load_recipe(recipe, overrides)), "fit", partial(_train_and_note_peak, Path(folder)))
    return {"peak": max(float(path.read_text()) for path in Path(folder).glob("peak-*"))}


def _train_and_note_peak(folder: Path, job: Any) -> None:
    from isotron.commands.console import configure_console
    from isotron.commands.launch.jobs import open_run

    configure_console()
    _, model = open_run(job)
    if not job.exp_manager.create_checkpoint_callback:
        model.save_to = lambda path: None
    model.trainer.fit(model)
    (folder / f"peak-{model.trainer.global_rank}").write_text(str(peak_memory()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plan_accuracy", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the widths and the lengths")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--training-only", action="store_true", help="leave out the checkpoint and the final save")
    parser.add_argument("--only", default="", help="the jobs whose names have this in them")
    options = parser.parse_args()
    rows = []
    errors = []
    with tempfile.TemporaryDirectory(prefix="isotron-") as scratch:
        for name, job in jobs(Path(scratch), options.scale, several_ranks=device() == "cpu").items():
            if options.only not in name:
                continue
            planned, measured = compare(job, options.steps, saves=not options.training_only)
            errors.append(planned / measured - 1)
            rows.append([name, f"{planned:.2f}", f"{measured:.2f}", f"{errors[-1]:+.1%}"])
            print(*rows[-1], sep="  ", file=sys.stderr)
    print_table(f"The largest rank's peak, on {hardware()}", ["Job", "Planned GiB", "Measured GiB", "Error"], rows)
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"A plan is more than {TOLERANCE:.0%} off.")


if __name__ == "__main__":
    main()
