"""Computes everything that `isotron plan` reports. A config.json and a sequence length are enough for it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from isotron.configs.corpus_data import BertData, CorpusData, SpanCorruptionData
from isotron.configs.data import DEFAULT_MAX_SEQ_LENGTH, RecordData
from isotron.configs.job import Job
from isotron.configs.vision import NevaData
from isotron.convert.location import locate
from isotron.convert.tensors import MODEL_WEIGHTS, find_weights, read_json
from isotron.errors import IsotronError
from isotron.nn.blocks import layout_problems
from isotron.parallel.cluster import Cluster
from isotron.planning.budgets import BudgetChooser
from isotron.planning.layouts import Choice, Layouts
from isotron.planning.machine import Capacity
from isotron.planning.weights import Weights
from isotron.planning.workload import SampleSize, Workload
from isotron.runs.data_module import DataModule
from isotron.specs.base import ModelSpec
from isotron.specs.kinds import job_spec

_MOST_LAYOUTS = 8


@dataclass(frozen=True)
class Plan:
    job: Job
    layouts: Layouts
    capacity: Capacity
    steps_per_epoch: int | None
    """None if the samples are assumed, because no data is named."""

    @cached_property
    def own(self) -> Choice:
        return self.layouts.choice(self.layouts.memory.spec.config)

    @cached_property
    def fitting(self) -> list[Choice]:
        return self.layouts.that_fit(_MOST_LAYOUTS)

    @property
    def cluster(self) -> Cluster:
        return self.layouts.memory.cluster

    @property
    def weights(self) -> Weights:
        return self.layouts.memory.weights

    @property
    def steps(self) -> int | None:
        limits = self.job.trainer
        return limits.total_steps(self.steps_per_epoch) if self.steps_per_epoch else limits.max_steps

    @property
    def own_fits(self) -> bool:
        return self.own.peak.bytes <= self.capacity.usable_bytes

    @property
    def is_refused(self) -> bool:
        """True if the user's layout does not fit, unless the devices' memory is only a guess."""
        return not self.own_fits and not self.capacity.is_assumed


def make_plan(job: Job) -> Plan:
    cluster = Cluster.described(job.trainer)
    if problem := cluster.fit_problem(job.model):
        raise IsotronError(problem)
    with _without_weights(job) as openable:
        spec = job_spec(openable)
        if problem := next(layout_problems(spec.architecture, spec.config), None):
            raise IsotronError(problem)
        sample, run, steps_per_epoch = _workloads(job, spec)
    capacity = Capacity.of(cluster, job.device_memory_gib)
    layouts = Layouts(BudgetChooser.of(spec, Weights(spec), sample, cluster, capacity, trains=True), run)
    return Plan(job, layouts, capacity, steps_per_epoch)


def _workloads(job: Job, spec: ModelSpec[Any]) -> tuple[Workload, Workload, int | None]:
    """Return the sample from which training chooses its budget, the whole run, and the steps in an epoch."""
    if sample := _assumed_sample(spec):
        workload = Workload([[sample] * job.model.global_batch_size], job.model.data.packed_sequence is not False)
        return workload, workload, None
    data = DataModule(spec, job.trainer, lambda warning: None, lambda: 0)
    data.prepare("fit")
    loader = data.training
    run = Workload.of_run(loader, job.trainer.total_steps(len(loader)), spec)
    return Workload.sampled(loader, spec), run, len(loader)


def _assumed_sample(spec: ModelSpec[Any]) -> SampleSize | None:
    """Size the longest sample that the config allows, for a real model or a given length without any data."""
    config = spec.config
    data = config.data
    architecture = spec.architecture
    length = None
    if isinstance(data, RecordData):
        length = data.train_ds.max_seq_length
    elif isinstance(data, NevaData):
        length = data.max_seq_length
    is_real = spec.source is not None or config.options.names_pretrained_parts
    if not data.is_built_in or not (is_real or length):
        return None
    if isinstance(data, SpanCorruptionData):
        return SampleSize((data.seq_length_dec,), source=data.seq_length, targets=data.seq_length_dec)
    if isinstance(data, CorpusData):
        share = data.masked_lm_prob if isinstance(data, BertData) else 1
        return SampleSize((data.seq_length,), targets=round(share * data.seq_length))
    length = length or min(DEFAULT_MAX_SEQ_LENGTH, architecture.max_position_embeddings)
    sequences, targets = spec.task.longest_sample(length)
    return SampleSize(
        segments=(length,) * sequences,
        source=length if architecture.has_a_stack_per_stage else 0,
        targets=targets,
        images=int(isinstance(data, NevaData)),
    )


@contextmanager
def _without_weights(job: Job) -> Iterator[Job]:
    """Replace the folder of a BERT or a T5 without weights by a copy with the few tensors that the import reads."""
    name = job.model.restore_from_path
    folder = Path(name).expanduser() if name else None
    if folder is None or not (folder / "config.json").exists() or find_weights(locate(str(folder))):
        yield job
        return
    tensors = _placeholder_tensors(folder / "config.json")
    if tensors is None:
        yield job
        return
    with tempfile.TemporaryDirectory(prefix="isotron-") as copy:
        for path in folder.iterdir():
            if not path.name.startswith(MODEL_WEIGHTS):
                Path(copy, path.name).symlink_to(path.absolute())
        save_file(tensors, Path(copy, "model.safetensors"))
        yield replace(job, model=replace(job.model, restore_from_path=copy))


def _placeholder_tensors(path: Path) -> dict[str, torch.Tensor] | None:
    config = read_json(path)
    model_type = str(config.get("model_type"))
    if model_type.endswith(("bert", "roberta", "mpnet")):
        return {}  # Without tensors, the import uses the config's `architectures`.
    if model_type.endswith("t5"):
        # transformers 5 writes every T5 as tied, but only the truly tied ones scale the decoder's output.
        is_tied = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
        # An mT5's config does not say, and no published mT5 is tied.
        is_tied = is_tied and model_type != "mt5"
        return {"shared.weight": torch.zeros(1)} | ({} if is_tied else {"lm_head.weight": torch.ones(1)})
    return None
