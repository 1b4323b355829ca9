"""Works out all that `isotron plan` reports."""

from dataclasses import dataclass

from isotron.commands.launch.jobs import model_class
from isotron.commands.plan.stand_ins import without_weights
from isotron.configs.job import Job
from isotron.engine.parallel.cluster import Cluster
from isotron.errors import IsotronError
from isotron.models.base import spec_of
from isotron.models.data_module import DataModule
from isotron.planning.layouts import Choice, choice_of, layouts_that_fit
from isotron.planning.machine import Capacity, idle_rank_bytes
from isotron.planning.memory import MemoryModel
from isotron.planning.weights import Weights
from isotron.planning.workload import Workload

_MOST_LAYOUTS = 8


@dataclass(frozen=True)
class Plan:
    job: Job
    model: MemoryModel
    capacity: Capacity
    steps_per_epoch: int
    own: Choice
    fitting: list[Choice]

    @property
    def own_fits(self) -> bool:
        return self.own.peak.bytes <= self.capacity.usable_bytes

    @property
    def is_refused(self) -> bool:
        """A guess at the devices' memory is no ground for it."""
        return not self.own_fits and not self.capacity.is_assumed


def make_plan(job: Job) -> Plan:
    config = job.model
    cluster = Cluster.described(job.trainer)
    if problem := cluster.fit_problem(config):
        raise IsotronError(problem)
    with without_weights(job) as openable:
        spec = spec_of(model_class(job), openable)
        data = DataModule(spec, job.trainer, lambda warning: None, lambda: 0)
        data.prepare("fit")
    idle_bytes = idle_rank_bytes(cluster)
    steps = job.trainer.total_steps(len(data.training))
    workload = Workload(data.training, steps, config.global_batch_size, config.data.packed_sequence is not False)
    model = MemoryModel(spec, Weights(spec), workload, cluster, idle_bytes)
    capacity = Capacity.of(cluster, job.device_memory_gib)
    fitting = layouts_that_fit(model, capacity.usable_bytes)[:_MOST_LAYOUTS]
    return Plan(job, model, capacity, len(data.training), choice_of(spec.config, model), fitting)
