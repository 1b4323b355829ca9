"""Chooses a job's budget: how many tokens a micro-batch gets, and how many layers are recomputed."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from isotron.configs.architecture import Architecture
from isotron.configs.model import ModelConfig
from isotron.data.batching.budget import Budget
from isotron.parallel.cluster import Cluster
from isotron.planning.machine import Capacity
from isotron.planning.memory import MemoryModel
from isotron.planning.timing import Rates, TimeModel
from isotron.planning.weights import Spec, Weights
from isotron.planning.workload import Workload

_SIZES = [quarters * 2**power for power in range(2, 17) for quarters in (4, 5, 6, 7)]
"""The budgets that are tried, from 16 tokens up. Small changes to an estimate seldom move a choice to the next."""
_MOST_TOKENS = {"cpu": 8192, "cuda": 65536}
_AS_FAST = 1.01  # A step that takes at most this many times the best time counts as equally fast.


@dataclass(frozen=True)
class BudgetChooser:
    """Chooses budgets from the job, a sample of its data and the device's total memory, and from nothing else."""

    memory: MemoryModel
    time: TimeModel
    capacity: Capacity

    @classmethod
    def of(
        cls, spec: Spec, weights: Weights, workload: Workload, cluster: Cluster, capacity: Capacity, trains: bool
    ) -> "BudgetChooser":
        parts = spec, weights, workload, cluster, trains
        return cls(MemoryModel(*parts), TimeModel(*parts, Rates.of(cluster, capacity)), capacity)

    def on(self, cluster: Cluster) -> "BudgetChooser":
        return replace(self, memory=replace(self.memory, cluster=cluster), time=replace(self.time, cluster=cluster))

    def choose(self, config: ModelConfig) -> Budget:
        """Choose what `config` leaves open. If nothing fits, return the budget that needs the least memory."""
        workload = self.memory.workload
        longest = workload.longest.tokens
        needed = self._needed_tokens(config)
        sizes = sorted({*_SIZES, longest, needed})
        layers = 0
        room = 0
        if config.chooses_recompute and self.memory.trains and not self._fits(config, needed, 0):
            most = config.most_layers_in_a_chunk(self.memory.spec.architecture)
            layers = bisect_left(range(most), True, key=lambda count: self._fits(config, needed, count))
            room = self._most_that_fits(config, [size for size in sizes if workload.shortest <= size < needed], 0)
        if not config.chooses_micro_batches:
            return Budget(config.micro_batch_tokens, layers, room)

        if room >= workload.longest_of_a_typical_step:  # Only the steps with a rare long sample recompute.
            limit = room
        else:
            # The longest sample takes its memory in any case, so others may fill as much.
            useful = [size for size in sizes if longest < size <= self._saturating_tokens(config)]
            limit = self._most_that_fits(config, useful, layers) or longest
        return self.fastest(config, Budget(limit, layers, room))

    def fastest(self, config: ModelConfig, limit: Budget) -> Budget:
        """Lower the budget's tokens where that is faster, as it is with a pipeline's bubble or with padding.

        Among budgets that are equally fast, the largest wins, because it runs a shared prefix the fewest times.
        """
        assert limit.tokens is not None
        most = min(limit.tokens, self._saturating_tokens(config))
        workload = self.memory.workload
        longest = workload.longest.tokens
        sizes = {size for size in (*_SIZES, longest, limit.tokens) if workload.shortest <= size <= most} or {most}
        if workload.shortest == longest:  # A micro-batch holds whole windows.
            sizes = {max(size // longest, 1) * longest for size in sizes}
        budgets = [replace(limit, tokens=size) for size in sorted(sizes, reverse=True)]
        if config.pipeline_model_parallel_size == 1 and config.data.packed_sequence is not False:
            return budgets[0]
        seconds = [self.time.step_seconds(config, budget) for budget in budgets]
        return next(budget for budget, own in zip(budgets, seconds, strict=True) if own <= _AS_FAST * min(seconds))

    def is_sure_to_fit(self, config: ModelConfig, budget: Budget) -> bool:
        """Tell whether even the largest micro-batch that the data could give fits with room to spare."""
        chosen = 0 if config.micro_batch_tokens else budget.tokens or 0  # The user's may be far above a whole batch.
        return self._fits(config, max(self._needed_tokens(config), chosen), budget.recomputed_layers)

    def _needed_tokens(self, config: ModelConfig) -> int:
        """Bound the largest micro-batch that the keys in `config` and the longest sample make unavoidable."""
        workload = self.memory.workload
        if config.micro_batch_tokens:
            most = max(config.micro_batch_tokens, workload.longest.tokens)
            return min(most, workload.most_tokens(workload.batch_size))
        share = -(-workload.batch_size // self.memory.cluster.data_ranks(config))
        return workload.most_tokens(min(config.micro_batch_size or 1, share))

    def _saturating_tokens(self, config: ModelConfig) -> int:
        most = _MOST_TOKENS[self.memory.cluster.accelerator] * config.context_parallel_size
        return min(self.time.saturating_tokens(config), most)

    def _most_that_fits(self, config: ModelConfig, sizes: list[int], layers: int) -> int:
        if sizes and self._fits(config, sizes[-1], layers):
            return sizes[-1]
        count = bisect_left(sizes[:-1], True, key=lambda size: not self._fits(config, size, layers))
        return sizes[count - 1] if count else 0

    def _fits(self, config: ModelConfig, tokens: int, layers: int) -> bool:
        return self.memory.bound(config, tokens, layers).bytes <= self.capacity.fillable_bytes(config)


def describe(config: ModelConfig, architecture: Architecture, budget: Budget) -> str:
    """Put a budget into words, as in "up to 4,096 tokens, recomputing 8 layers"."""
    size = config.micro_batch_size
    text = f"up to {budget.tokens:,} tokens" if budget.tokens else f"{size} sample{'s' * (size != 1)}"
    if config.activations_checkpoint_granularity in ("full", "selective"):
        return f"{text}, with {config.activations_checkpoint_granularity} recompute"
    if not (layers := budget.recomputed_layers):
        return f"{text}, without recompute"
    count = layers * config.chunks_per_rank
    where = " of each stage" if config.pipeline_model_parallel_size > 1 else ""
    is_all = layers >= config.most_layers_in_a_chunk(architecture)
    text += ", recomputing " + ("every layer" if is_all else f"{count} layer{'s' * (count > 1)}{where}")
    if budget.recompute_above:
        text += f" in steps with a micro-batch of more than {budget.recompute_above:,} tokens"
    return text
