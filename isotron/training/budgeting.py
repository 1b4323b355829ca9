"""Chooses the micro-batch budget before the weights load, and lowers it whenever memory runs out."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torch.distributed import ProcessGroup

from isotron.configs.layout import Layout
from isotron.configs.model import ModelConfig
from isotron.data.batching.budget import Budget
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.loaders import Loader
from isotron.engine.schedule import Failure, MicroBatchOutOfMemoryError
from isotron.engine.step import Engine
from isotron.errors import IsotronError, printable
from isotron.optim.base import choose_optimizer
from isotron.parallel.cluster import Cluster
from isotron.parallel.groups import Groups, all_gather_objects, on_first_rank
from isotron.planning.budgets import BudgetChooser, describe
from isotron.planning.layouts import Layouts
from isotron.planning.machine import GIB, Capacity, gib
from isotron.planning.weights import Weights
from isotron.planning.workload import Workload
from isotron.specs.base import ModelSpec
from isotron.training.world import World

logger = logging.getLogger("isotron")

T = TypeVar("T")

FAILURES_FILE = "out_of_memory.jsonl"


class Budgeting:
    def __init__(self, spec: ModelSpec[Any]) -> None:
        self._spec = spec
        self._config = spec.config
        self._job: tuple[World, Loader] | None = None
        """The ranks and the data that the budget was chosen for."""
        self._chosen = Budget(spec.config.micro_batch_tokens)
        self._failures: list[tuple[int, Failure]] = []
        """Each failure lowers the budget from its step on, so a resumed run splits every step as it did before."""
        self._conditions: dict[str, Any] = {}
        self._file: Path | None = None

    def choose_for_job(self, world: World, memory_gib: float | None, loader: Loader, steps: int, trains: bool) -> None:
        """Choose the budget for a stage, and raise if the job cannot fit. All ranks call this together."""
        if self._job == (world, loader):
            return
        cluster = world.cluster
        group = world.waiting if world.has_other_ranks else Groups.alone().waiting
        own = Capacity.of(cluster, memory_gib)
        capacity = min(all_gather_objects(own, group), key=lambda each: each.total_bytes)
        self._chosen = on_first_rank(lambda: self._checked_choice(cluster, capacity, loader, steps, trains), group)
        self._capacity = capacity
        self._job = world, loader
        self._failures = []
        self._file = None
        self._conditions = _conditions(self._config, cluster, capacity, trains)

    def choose_for_scoring(self, engine: Engine, batch: GlobalBatch) -> None:
        """Choose the budget for records that the caller passes to a model, unless a job has chosen one already."""
        if self._job is None and self._config.chooses_micro_batches:
            cluster = Cluster(engine.device.type, engine.dtype, devices=1, num_nodes=1, launcher=None)
            workload = Workload.of([batch], self._spec)
            chooser = BudgetChooser.of(self._spec, self._weights, workload, cluster, Capacity.of(cluster, None), False)
            self._chosen = chooser.choose(self._config)

    def remember_in(self, folder: Path, group: ProcessGroup) -> None:
        """Read the failures that earlier starts of this run had at the same layout, and record new ones there."""
        file = self._file = folder / FAILURES_FILE
        self._failures = on_first_rank(lambda: list(_read_failures(file, self._conditions)), group)

    def at(self, step: int) -> Budget:
        return self._lowered(self._chosen, [failure for since, failure in self._failures if since <= step])

    def run(self, engine: Engine, batch: GlobalBatch, step: int, attempt: Callable[[GlobalBatch], T]) -> T:
        """Call `attempt` on all ranks until the batch fits. An attempt that runs out of memory must leave no trace."""
        engine.set_budget(self.at(step))
        is_first_rank = engine.groups.world.rank() == 0
        survived: list[Failure] = []
        while True:
            try:
                result = attempt(engine.split(batch))
                break
            except MicroBatchOutOfMemoryError as error:
                failures = error.failures
            engine.set_budget(self._after(failures, engine.budget))
            survived += failures
            problem = f"Out of memory with a micro-batch of {max(each.tokens for each in failures):,} tokens"
            if not self._config.is_data_parallel_only:
                raise IsotronError(f"{problem}. {self._how_to_continue(step, failures, engine.budget)}")
            if is_first_rank:
                logger.warning(f"{problem}. Trying again with micro-batches of {self._describe(engine.budget)}.")
        self._failures += [(step, failure) for failure in survived]
        if is_first_rank:
            self._record(step, survived)
        return result

    def notes(self, engine: Engine, trains: bool) -> Iterator[str]:
        """Describe the micro-batches and the optimizer, for the start of a run's log."""
        config = self._config
        is_chosen = config.chooses_micro_batches or self._chosen.recomputed_layers
        reason = f", chosen for {gib(self._capacity.total_bytes)} a rank" if is_chosen else ""
        yield f"Micro-batches: {self._describe(self._chosen)}{reason}"
        if self._failures:
            lowered = self._lowered(self._chosen, [failure for _, failure in self._failures])
            yield (
                f"This run has run out of memory before, so from step {max(since for since, _ in self._failures) + 1} "
                f"on it takes {self._describe(lowered)}. Delete {self._file} to try the larger budget again."
            )
        if trains and engine.config.optim.is_distributed and (ranks := engine.groups.replicas.size()) > 1:
            name = type(choose_optimizer(engine.config.optim)).__name__
            yield f"Optimizer: {name}, with its state sharded over {ranks} ranks"

    @cached_property
    def _weights(self) -> Weights:
        return Weights(self._spec)

    @cached_property
    def _most_layers(self) -> int:
        return self._config.most_layers_in_a_chunk(self._spec.architecture)

    def _checked_choice(self, cluster: Cluster, capacity: Capacity, loader: Loader, steps: int, trains: bool) -> Budget:
        config = self._config
        sample = Workload.sampled(loader, self._spec)
        chooser = BudgetChooser.of(self._spec, self._weights, sample, cluster, capacity, trains)
        budget = chooser.choose(config)
        if chooser.is_sure_to_fit(config, budget):
            return budget
        layouts = Layouts(chooser, Workload.of_run(loader, steps, self._spec))
        # Refuse only if the estimate exceeds all of the memory. Near the limit, it is more accurate to try.
        if (needed := layouts.memory.peak(config, budget).bytes) <= capacity.total_bytes:
            return budget
        lines = [
            f"The job does not fit. With micro-batches of {self._describe(budget)}, a rank needs about {gib(needed)}, "
            f"and has {gib(capacity.total_bytes)} ({capacity.origin})."
        ]
        if sample.longest_origin and layouts.memory.least(config) <= capacity.total_bytes:
            longest = f"{sample.longest_origin}, with {sample.longest.tokens:,} tokens"
            lines.append(f"The longest sample is {longest}, and no micro-batch of it can be smaller.")
        lines.append(layouts.advice(layouts.that_fit(1)))
        lines.append(
            "`isotron plan` with the same arguments shows the figures. To try anyway, raise device_memory_gib."
        )
        raise IsotronError("\n".join(lines))

    def _lowered(self, budget: Budget, failures: Sequence[Failure]) -> Budget:
        for failure in failures:
            if failure.samples > 1:
                budget = budget.below(failure.tokens)
            else:
                budget = budget.recomputing(failure.tokens, self._most_layers)
        return budget

    def _after(self, failures: Sequence[Failure], budget: Budget) -> Budget:
        """Lower the budget, or raise if no budget can help."""
        for failure in failures:
            if not failure.samples:
                raise MemoryError("A micro-batch without any sample did not fit.")
            if failure.samples == 1 and not failure.can_recompute:
                raise IsotronError(self._does_not_fit(failure))
        return self._lowered(budget, failures)

    def _does_not_fit(self, failure: Failure) -> str:
        remedies = ["remove or shorten it", "split it over ranks with model.context_parallel_size"]
        if self._spec.architecture.has_a_stack_per_stage:
            remedies[1] = "split the model over ranks with model.tensor_model_parallel_size"
        if failure.in_training and self._config.activations_checkpoint_granularity in (None, "selective"):
            remedies.insert(0, "set model.activations_checkpoint_granularity=auto")
        return (
            f"Out of memory: {printable(failure.origin)} has {failure.tokens:,} tokens, and does not fit even alone. "
            f"If no other program is using the device, {', '.join(remedies[:-1])}, or {remedies[-1]}."
        )

    def _how_to_continue(self, step: int, failures: Sequence[Failure], budget: Budget) -> str:
        reason = "Only data parallelism can repeat a step in place."
        if not self._record(step, failures):
            key = (
                f"micro_batch_tokens={budget.tokens}"
                if failures[0].samples > 1
                else "activations_checkpoint_granularity=full"
            )
            return f"{reason} Start again with model.{key}."
        return f"{reason} Run the same command again: it resumes with micro-batches of {self._describe(budget)}."

    def _record(self, step: int, failures: Sequence[Failure]) -> bool:
        """Append to the run's file, if it has one. Several ranks may do so at once."""
        if self._file is None or not failures:
            return False
        rows = [{"global_step": step, "setting": self._conditions, **asdict(failure)} for failure in failures]
        is_cut_short = self._file.exists() and not self._file.read_bytes().endswith(b"\n")
        with self._file.open("a") as file:
            file.write("\n" * is_cut_short + "".join(json.dumps(row) + "\n" for row in rows))
        return True

    def _describe(self, budget: Budget) -> str:
        return describe(self._config, self._spec.architecture, budget)


def _conditions(config: ModelConfig, cluster: Cluster, capacity: Capacity, trains: bool) -> dict[str, Any]:
    """List the settings that decide how much fits. Defaults are left out, so that adding a key changes no record."""
    layout = {key.name: value for key in fields(Layout) if (value := getattr(config, key.name)) != key.default}
    return layout | {
        "trains": trains,
        "ranks": cluster.world_size,
        "dtype": str(cluster.dtype).removeprefix("torch."),
        "memory_gib": round(capacity.total_bytes / GIB),
        "optimizer": config.optim.name,
        "packed": config.data.packed_sequence is not False,
    }


def _read_failures(file: Path, setting: dict[str, Any]) -> Iterator[tuple[int, Failure]]:
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError, KeyError, TypeError):  # A kill may have cut a line short.
            row = json.loads(line)
            if row["setting"] == setting:
                yield row["global_step"], Failure(**{key.name: row[key.name] for key in fields(Failure)})
