"""Writes sample_losses.jsonl, which lists each scored sample's loss and text, the worst first."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from isotron.data.batching.global_batch import GlobalBatch
from isotron.parallel.groups import on_first_rank
from isotron.training.runtime import runtime_of
from isotron.training.sample_rows import gather_rows, origin_fields, own_samples, sample_texts, write_rows

FILE_NAME = "sample_losses.jsonl"


class SampleLosses(Callback):
    def __init__(self, folder: Callable[[], Path]) -> None:
        self._folder = folder

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._rows: dict[tuple[int, int], dict[str, Any]] = {}
        self._scored: Counter[str] = Counter()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: GlobalBatch, batch_idx: int, *_: Any, **__: Any
    ) -> None:
        runtime = runtime_of(pl_module)
        first = self._scored[batch.dataset_name]  # Scoring goes through each set in order.
        self._scored[batch.dataset_name] += len(batch.samples)
        batch = outputs["batch"]  # A task may have made its own, whose samples come from no dataset.
        for number in own_samples(batch, runtime.engine):
            sample = batch.samples[number]
            dataset = batch.datasets[number] if batch.datasets else None
            self._rows[batch_idx, number] = {
                **origin_fields(sample.origin),
                "loss": outputs["sample_losses"][number],
                "tokens": sample.num_targets,
                **sample_texts(sample, dataset, first + number, runtime.spec.tokenizer),
            }

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        engine = runtime_of(pl_module).engine
        rows = gather_rows(self._rows, engine)
        worst_first = [rows[place] for place in sorted(rows, key=lambda place: (-rows[place]["loss"], place))]
        on_first_rank(lambda: write_rows(self._folder() / FILE_NAME, worst_first), engine.groups.waiting)

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end
