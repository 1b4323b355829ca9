"""sample_losses.jsonl: each scored sample's own loss, the worst first."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from isotron.atomic import written_aside
from isotron.data.batches import GlobalBatch
from isotron.data.samples import LANGUAGE_MODELLING

FILE_NAME = "sample_losses.jsonl"


class SampleLosses(Callback):
    def __init__(self, folder: Callable[[], Path]) -> None:
        self._folder = folder
        self._rows: list[dict[str, Any]] = []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: GlobalBatch, *args: Any, **kwargs: Any
    ) -> None:
        for sample, loss in zip(batch.samples, outputs["sample_losses"], strict=True):
            place = re.fullmatch(r"(.*):(\d+)(?: \(record (\d+)\))?", sample.origin, re.DOTALL)
            row = {"file": place[1], "line": int(place[2])} if place else {"sample": sample.origin}
            row |= {"record": int(place[3])} if place and place[3] else {}
            self._rows.append({**row, "loss": loss, "tokens": sample.supervised(LANGUAGE_MODELLING)})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rows, self._rows = sorted(self._rows, key=lambda row: -row["loss"]), []
        if trainer.is_global_zero:
            with written_aside(self._folder() / FILE_NAME) as draft:
                draft.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_batch_end(*args, **kwargs)

    on_test_end = on_validation_end
