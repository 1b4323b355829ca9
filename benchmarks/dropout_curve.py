"""Pretrains with dropout on one rank and at TP2 x PP2, and fails if the two loss curves diverge."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 50
TOLERANCE = 1e-4
JOB = ["--config-name", "gpt_pretrain", f"trainer.max_steps={STEPS}", "trainer.precision=32", "model.optim.lr=1e-3"]
JOB += ["model.hidden_dropout=0.1", "model.attention_dropout=0.1"]
SPLIT = [
    "trainer.devices=4",
    "model.tensor_model_parallel_size=2",
    "model.pipeline_model_parallel_size=2",
    "model.micro_batch_size=2",
]


def curve(*layout: str) -> list[float]:
    with tempfile.TemporaryDirectory(prefix="isotron-") as folder:
        command = [sys.executable, "-m", "isotron", "train", *JOB, *layout, f"exp_manager.explicit_log_dir={folder}"]
        subprocess.run(command, check=True)
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return [row["reduced_train_loss"] for row in rows if "reduced_train_loss" in row]


def main() -> None:
    alone = curve()
    distance = max(abs(one - other) for one, other in zip(alone, curve(*SPLIT), strict=True))
    print(f"In {len(alone)} steps the loss goes from {alone[0]:.3f} to {alone[-1]:.3f}.")
    print(f"The two curves are at most {distance:.1e} apart, where {TOLERANCE:.0e} is allowed.")
    sys.exit(distance > TOLERANCE)


if __name__ == "__main__":
    main()
