"""The ways of splitting a step that `isotron verify` tries."""

import copy
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from isotron.configs.architecture import Architecture
from isotron.configs.job import Job
from isotron.configs.layout import Layout
from isotron.configs.model import optimizer_name, prefix_sharing

_MICRO_BATCH_SIZE = 4
"""The size for a job that sets none. A fixed size gives every layout several micro-batches."""


@dataclass(frozen=True)
class Case:
    ranks: int = 1
    micro_batch_size: int | None = 1
    """The samples in a micro-batch, or None to fill micro-batches by tokens."""
    packed: bool = False
    distributed_optimizer: bool = False
    layout: dict[str, Any] = field(default_factory=dict)
    """The keys of `Layout` that are not at their defaults."""
    precision: str = "32"
    share_prefixes: Literal["auto", True, False] = False

    @property
    def settings(self) -> Layout:
        return Layout(micro_batch_size=self.micro_batch_size, **self.layout)

    @property
    def parallelism(self) -> str:
        settings = self.settings
        sizes = {
            "DP": self.ranks // settings.ranks_per_replica,
            "TP": settings.tensor_model_parallel_size,
            "PP": settings.pipeline_model_parallel_size,
            "CP": settings.context_parallel_size,
        }
        features = {
            f"EP{settings.expert_model_parallel_size}": settings.expert_model_parallel_size > 1,
            "sequence parallel": settings.sequence_parallel,
            "interleaved": settings.chunks_per_rank > 1,
            "recompute": settings.activations_checkpoint_granularity in ("full", "selective"),
            "distributed optimizer": self.distributed_optimizer,
            "shared prefixes": self.share_prefixes is True,
            "bf16": self.precision == "bf16",
            "fp16": self.precision == "16",
        }
        grid = " x ".join(f"{name}{size}" for name, size in sizes.items() if size > 1) or "one rank"
        return ", ".join([grid, *(name for name, is_on in features.items() if is_on)])

    def apply(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of the user's config that takes one step, split this way."""
        values = copy.deepcopy(values)
        model = values.setdefault("model", {})
        model.update(vars(self.settings), exact_attention_dropout=True)
        packing = "auto" if self.packed else False
        model.setdefault("data", {}).update(packed_sequence=packing, share_prefixes=self.share_prefixes)
        optim = model.setdefault("optim", {})
        optim["name"] = optimizer_name(optim.get("name", "auto"), sharded=self.distributed_optimizer)
        values.setdefault("trainer", {}).update(
            devices=None,
            num_nodes=None,
            precision=self.precision,
            max_steps=1,
            limit_val_batches=0,
            enable_progress_bar=False,
        )
        return values


def candidate_cases(job: Job, architecture: Architecture) -> list[Case]:
    """List the cases to try. The first is the baseline, with no parallelism and one sample at a time."""
    config = job.model
    # Stay close to the user's own size, which is the only one known to fit in memory.
    own_size = config.micro_batch_size or _MICRO_BATCH_SIZE
    sizes = sorted({min(size, config.global_batch_size) for size in (1, 2, 2 * own_size)} | {own_size})
    cases = [Case(1, size, packed) for size in sizes for packed in (False, True)]
    if config.chooses_micro_batches:
        cases.append(own_case(job, "32"))

    def smallest_fit(key: str) -> int:
        return next((n for n in (2, 3, 4) if not any(Layout(**{key: n}).fit_problems(architecture))), 2)  # type: ignore[arg-type]

    tensor = {"tensor_model_parallel_size": smallest_fit("tensor_model_parallel_size")}
    pipeline = {"pipeline_model_parallel_size": smallest_fit("pipeline_model_parallel_size")}
    context = {"context_parallel_size": 2}
    layouts: list[tuple[int, dict[str, Any]]] = [
        (1, {"activations_checkpoint_granularity": "full"}),
        (2, {}),
        (1, tensor),
        (1, tensor | {"sequence_parallel": True}),
        (1, pipeline),
        (1, pipeline | {"virtual_pipeline_model_parallel_size": 2}),
        (1, context),
        (1, tensor | pipeline),
        (2, context),
        (1, _own_layout(config)),
    ]
    experts = {"expert_model_parallel_size": smallest_fit("expert_model_parallel_size")}
    if architecture.has_experts:
        layouts += [(1, experts), (1, experts | context), (1, experts | tensor)]
    for replicas, layout in layouts:
        case = Case(replicas * Layout(**layout).fewest_ranks, own_size, True, layout=layout)
        cases += [replace(case, packed=False), case]
    cases.append(Case(2, own_size, True, distributed_optimizer=True))
    if architecture.has_experts:
        ranks = Layout(**experts).fewest_ranks  # type: ignore[arg-type]
        cases.append(Case(ranks, own_size, True, distributed_optimizer=True, layout=experts))
    if prefix_sharing(config, architecture):
        cases.append(Case(1, sizes[-1], True, share_prefixes=True))
        own = Case(config.fewest_ranks, own_size, True, layout=_own_layout(config))
        cases += [replace(own, share_prefixes=True)] if own.layout else []
    return [case for i, case in enumerate(cases) if case not in cases[:i]]


def own_case(job: Job, precision: str) -> Case:
    """Describe the job's own split, in `precision` and so with that precision's kernels."""
    config = job.model
    is_packed = config.data.packed_sequence is not False
    layout = _own_layout(config)
    ranks = config.fewest_ranks
    replicas = ranks // (config.tensor_model_parallel_size * config.pipeline_model_parallel_size)
    case = Case(ranks, config.micro_batch_size, is_packed, config.optim.on_replicas(replicas).is_distributed, layout)
    return replace(case, precision=precision, share_prefixes=config.data.share_prefixes)


def _own_layout(config: Layout) -> dict[str, Any]:
    keys = [key for key in fields(Layout) if key.name != "micro_batch_size"]
    return {key.name: getattr(config, key.name) for key in keys if getattr(config, key.name) != key.default}
