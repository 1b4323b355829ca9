"""Isotron as a contender, with a recipe's default settings."""

from typing import Any

from lightning.pytorch import Callback
from safetensors.torch import save_file

import isotron
from benchmarks.harness import now, peak_memory, timed_seconds
from isotron.commands.launch.jobs import build_model
from isotron.configs.job import parse_job
from isotron.nn import cpu_kernels
from isotron.training.trainer import bare_trainer


class Clock(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())

    on_validation_batch_end = on_train_batch_end


def open_model(recipe: str, overrides: list[str], *callbacks: Callback) -> Any:
    job = parse_job(isotron.load_recipe(recipe, ["trainer.enable_progress_bar=false", *overrides]))
    return build_model(job, bare_trainer(job, callbacks))


def run(
    recipe: str, overrides: list[str], scoring: bool, gradient_file: str | None = None, with_onednn: bool = False
) -> dict[str, Any]:
    """Time a job. Unless `with_onednn` is set, its matmuls go to the same library as its peers'."""
    cpu_kernels._PREFERS_ONEDNN &= with_onednn
    model = open_model(recipe, overrides, clock := Clock())
    (model.trainer.validate if scoring else model.trainer.fit)(model)
    runtime = model._runtime
    metrics = model._run.metrics.latest
    outcome = {
        "seconds": timed_seconds(clock.times),
        "peak": peak_memory(),
        "kernels": runtime.engine.backend.fused_kernels,
        "tokens_at_once": runtime.engine.budget.tokens,
        "loss": metrics.get("reduced_train_loss"),
        "grad_norm": metrics.get("grad_norm"),
    }
    if gradient_file:  # The buffers still hold the last step's gradient.
        gradient = runtime.engine.gather(runtime.engine.shards, lambda shard: runtime.optimizer.read(shard, "grad"))
        save_file({name: tensor.clone() for name, tensor in gradient.items()}, gradient_file)
    return outcome
