"""Lets `fit`, `validate` and `test` take records where Lightning takes dataloaders."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from isotron.configs.data import Split
from isotron.data.records.in_memory import stored_records
from isotron.errors import IsotronError
from isotron.training.runtime import Runtime
from isotron.training.world import World

NO_DATALOADER = (
    "The model makes its own batches. Give the trainer no dataloader: name files in model.data, or pass the records "
    "themselves, as in trainer.fit(model, records)."
)


@contextmanager
def reading_records(runtime: Runtime, records: Mapping[Split, Any], is_training: bool) -> Iterator[None]:
    """Put records in place of the config's files. A model keeps those that it is trained with, and no others."""
    given = {split: each for split, each in records.items() if each is not None}
    if any(isinstance(each, DataLoader | LightningDataModule) for each in given.values()):
        raise IsotronError(NO_DATALOADER)
    if not given:
        yield
        return
    data = runtime.spec.given_config.data
    files = {split: stored_records(each, split, data) for split, each in given.items()}
    spec = runtime.spec.with_data(data.keys_naming(files, is_training), keeps_head=runtime.optimizer is not None)
    with runtime.using(spec, for_good=is_training):
        yield


def require_same_samples(runtime: Runtime, world: World, stage: str) -> None:
    """Refuse records that differ between ranks. Each rank runs the program for itself, and reads the whole batch."""
    if not runtime.spec.given_data_keys or not world.has_other_ranks:
        return
    fingerprints = [""] * world.cluster.world_size
    dist.all_gather_object(fingerprints, runtime.data.fingerprint(stage), world.waiting)
    if len(set(fingerprints)) > 1:
        raise IsotronError(
            "The ranks were given different records. Give each rank all of them, in the same order. "
            "If the program shuffles or splits them, set its seed."
        )
