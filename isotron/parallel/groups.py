"""A layout's process groups, and collectives. Groups are passed explicitly: `parallel_state` stays empty."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from isotron.configs.layout import Layout
from isotron.errors import IsotronError
from isotron.parallel import mcore
from isotron.parallel.environment import variable_set

T = TypeVar("T")

_NO_TIMEOUT = timedelta(days=20)
"""An endless timeout, in practice. A rank that dies is still noticed at once, because its connections close."""


@dataclass(frozen=True)
class Groups:
    tensor: ProcessGroup
    context: ProcessGroup
    data: ProcessGroup
    pipeline: ProcessGroup
    replicas: ProcessGroup
    """The data and context ranks, which hold the same weights."""
    model: ProcessGroup
    """The tensor and pipeline ranks, which together hold one copy of the weights."""
    expert: ProcessGroup
    """The replicas that the experts are divided among."""
    expert_replicas: ProcessGroup
    """The replicas that hold the same experts."""
    expert_model: ProcessGroup
    """The tensor, expert and pipeline ranks, which together hold one copy of the experts."""
    embedding: ProcessGroup | None
    """The first and the last pipeline stage. It is None on other stages, and without a pipeline."""
    world: ProcessGroup
    host: ProcessGroup
    """All ranks, over gloo, for flags and objects. Over NCCL, they would make the host wait for the device."""
    waiting: ProcessGroup
    """All ranks, over gloo and with no timeout, for waiting while a rank reads or writes files."""
    background: ProcessGroup
    """A second group like `waiting`, for the thread that writes a checkpoint."""

    @classmethod
    def alone(cls) -> "Groups":
        """Make groups of one rank, for a model outside a Trainer. They have no backend and are not registered."""
        group = ProcessGroup(dist.HashStore(), 0, 1)
        groups: dict[str, Any] = {field.name: group for field in fields(cls)}
        groups["embedding"] = None
        return cls(**groups)

    @classmethod
    def of(cls, layout: Layout, all_ranks_are_local: bool, timeout: timedelta) -> "Groups":
        """Create the groups of a layout, or reuse them. All ranks must call this together."""
        sizes = (layout.pipeline_model_parallel_size, -1, layout.context_parallel_size)
        # Megatron's order: tensor ranks are neighbours, because they communicate the most.
        grid = torch.arange(dist.get_world_size()).view(*sizes, layout.tensor_model_parallel_size)
        pipeline, data, context, tensor = range(4)
        world = dist.group.WORLD
        assert world is not None

        def along(*axes: int, ranks: torch.Tensor = grid) -> Any:
            members = ranks.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
            with on_loopback(all_ranks_are_local):
                return _own_group(world, axes, tuple(map(tuple, members.flatten(0, -2).tolist())), timeout)

        # Experts are divided among neighbouring replicas, which may be data or context ranks.
        by_expert = grid.view(len(grid), -1, layout.expert_model_parallel_size, layout.tensor_model_parallel_size)
        expert_replica, expert = data, context
        is_split = layout.expert_model_parallel_size > 1
        return cls(
            tensor=along(tensor),
            context=along(context),
            data=along(data),
            pipeline=along(pipeline),
            replicas=along(data, context),
            model=along(pipeline, tensor),
            expert=along(expert, ranks=by_expert) if is_split else _single_rank(world),
            expert_replicas=along(expert_replica, ranks=by_expert) if is_split else along(data, context),
            expert_model=along(pipeline, expert, tensor, ranks=by_expert) if is_split else along(pipeline, tensor),
            embedding=along(pipeline, ranks=grid[[0, -1]]) if len(grid) > 1 else None,
            world=world,
            host=_host_group(world, all_ranks_are_local, timeout, "host"),
            waiting=waiting_group(all_ranks_are_local),
            background=_host_group(world, all_ranks_are_local, _NO_TIMEOUT, "background"),
        )

    def for_megatron(self) -> Any:
        return mcore.ProcessGroupCollection(
            tp=self.tensor,
            cp=self.context,
            dp=self.data,
            pp=self.pipeline,
            dp_cp=self.replicas,
            mp=self.model,
            embd=self.embedding,
            pos_embd=None,
            intra_dist_opt=self.world,
            ep=self.expert,
            expt_tp=self.tensor,
            expt_dp=self.expert_replicas,
            tp_ep_pp=self.expert_model,
        )


@cache
def _own_group(
    world: ProcessGroup, axes: tuple[int, ...], teams: tuple[tuple[int, ...], ...], timeout: timedelta
) -> Any:
    """Create a group for each team, once for each `world`, and return this rank's."""
    return dist.new_subgroups_by_enumeration([list(team) for team in teams], timeout)[0]


@cache
def _single_rank(world: ProcessGroup) -> ProcessGroup:
    """Return one single-rank group for each `world`, so that equal layouts have equal groups."""
    return Groups.alone().expert


def waiting_group(all_ranks_are_local: bool) -> ProcessGroup:
    """Return `Groups.waiting` before there is a layout. All ranks must make the first call together."""
    assert dist.group.WORLD is not None
    return _host_group(dist.group.WORLD, all_ranks_are_local, _NO_TIMEOUT, "waiting")


@cache
def _host_group(world: ProcessGroup, all_ranks_are_local: bool, timeout: timedelta, purpose: str) -> Any:
    with on_loopback(all_ranks_are_local):
        return dist.new_group(backend="gloo", timeout=timeout, group_desc=purpose) if world.size() > 1 else world


def on_loopback(all_ranks_are_local: bool) -> AbstractContextManager[None]:
    """Keep new gloo groups from listening on the network when all ranks are on this machine."""
    if not all_ranks_are_local or "GLOO_SOCKET_IFNAME" in os.environ:
        return nullcontext()
    return variable_set("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def all_reduce(tensor: torch.Tensor, *groups: ProcessGroup, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
    for group in groups:
        if group.size() > 1:
            dist.all_reduce(tensor, op, group)
    return tensor


def with_summed_gradient(tensor: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """Return `tensor` so that its gradient is summed over `group`, whose ranks each compute a part of it.

    Unlike megatron-core's function, this takes a gradient of any strides, and does not overwrite it.
    """
    return tensor if group.size() == 1 else _SummedGradient.apply(tensor, group)


class _SummedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return all_reduce(grads[0].clone(memory_format=torch.contiguous_format), ctx.group), None


def all_gather(tensor: torch.Tensor, group: ProcessGroup) -> list[torch.Tensor]:
    if group.size() == 1:
        return [tensor]
    pieces = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(pieces, tensor.contiguous(), group)
    return pieces


def all_gather_objects(value: Any, group: ProcessGroup) -> list[Any]:
    values = [value] * group.size()
    if group.size() > 1:
        dist.all_gather_object(values, value, group)
    return values


def gather_objects(value: Any, group: ProcessGroup) -> list[Any]:
    """Return all ranks' values on rank 0, and an empty list elsewhere."""
    values = [value] * group.size()
    if group.size() > 1:
        dist.gather_object(value, values if group.rank() == 0 else None, group=group, group_dst=0)
    return values if group.rank() == 0 else []


def on_first_rank(action: Callable[[], T], group: ProcessGroup) -> T:
    """Run `action` on rank 0, and give every rank its result or its error, so that none is left waiting."""
    outcome: list[Any] = [None]
    if group.rank() == 0:
        try:
            outcome[0] = action()
        except (IsotronError, OSError) as error:
            outcome[0] = error
    if group.size() > 1:
        dist.broadcast_object_list(outcome, group=group, group_src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
