"""Computes everything that `isotron plan` reports."""

from dataclasses import dataclass
from typing import Any

from isotron.commands.plan.stand_ins import assumed_sample, without_weights
from isotron.configs.job import Job
from isotron.errors import IsotronError
from isotron.nn.blocks import layout_problems
from isotron.parallel.cluster import Cluster
from isotron.planning.budgets import BudgetChooser
from isotron.planning.layouts import Choice, Layouts
from isotron.planning.machine import Capacity
from isotron.planning.weights import Weights
from isotron.planning.workload import Workload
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
    own: Choice
    fitting: list[Choice]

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
    with without_weights(job) as openable:
        spec = job_spec(openable)
        if problem := next(layout_problems(spec.architecture, spec.config), None):
            raise IsotronError(problem)
        sample, run, steps_per_epoch = _workloads(job, spec)
    capacity = Capacity.of(cluster, job.device_memory_gib)
    layouts = Layouts(BudgetChooser.of(spec, Weights(spec), sample, cluster, capacity, trains=True), run)
    return Plan(job, layouts, capacity, steps_per_epoch, layouts.choice(spec.config), layouts.that_fit(_MOST_LAYOUTS))


def _workloads(job: Job, spec: ModelSpec[Any]) -> tuple[Workload, Workload, int | None]:
    """Return the sample from which training chooses its budget, the whole run, and the steps in an epoch."""
    if sample := assumed_sample(spec):
        workload = Workload([[sample] * job.model.global_batch_size], job.model.data.packed_sequence is not False)
        return workload, workload, None
    data = DataModule(spec, job.trainer, lambda warning: None, lambda: 0)
    data.prepare("fit")
    loader = data.training
    run = Workload.of_run(loader, job.trainer.total_steps(len(loader)), spec)
    return Workload.sampled(loader, spec), run, len(loader)
