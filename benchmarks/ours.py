"""Isotron as a contender, with a recipe's default settings and the allocator settings of its command."""

from typing import Any

from lightning.pytorch import Callback

import isotron
from benchmarks.harness import now
from isotron.commands.jobs import build_model
from isotron.commands.main import collect_garbage_rarely, keep_freed_memory
from isotron.configs.job import parse_job
from isotron.training.trainer import bare_trainer


class Clock(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())

    on_validation_batch_end = on_train_batch_end


def open_model(recipe: str, overrides: list[str], *callbacks: Callback) -> Any:
    job = parse_job(isotron.load_recipe(recipe, ["trainer.enable_progress_bar=false", *overrides]))
    return build_model(job, bare_trainer(job.trainer, callbacks))


def run(recipe: str, overrides: list[str], scoring: bool) -> dict[str, float]:
    collect_garbage_rarely()
    keep_freed_memory()
    model = open_model(recipe, overrides, clock := Clock())
    (model.trainer.validate if scoring else model.trainer.fit)(model)
    return {"seconds": clock.times[-1] - clock.times[0]}
