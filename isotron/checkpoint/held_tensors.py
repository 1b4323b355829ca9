"""The weights and the optimizer's state as the ranks hold them. Every element is in exactly one rank's pieces."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from isotron.convert.checkpoint.chunks import HeldTensor
from isotron.convert.lazy import Box, LazyTensor, TensorSlice, assembled, shape_of
from isotron.engine.step import Engine
from isotron.optim.megatron import MegatronOptimizer
from isotron.parallel.groups import gather_objects, on_first_rank

T = TypeVar("T")

_REQUEST_LENGTH = 17
"""A piece's number, then a start and a stop for each of up to eight dimensions."""
_DONE = -1


def held_tensors(engine: Engine, optimizer: MegatronOptimizer | None, kind: str) -> dict[str, HeldTensor]:
    """Return views of this rank's share of the fp32 tensors to save. `kind` is `weight` or an optimizer state."""
    engine.wait_for_weights()
    groups = engine.groups
    held = {}
    with_state = set(optimizer.shards_by_state.get(kind, ())) if optimizer else set()
    for number, shard in enumerate(shard for shard in engine.stored_shards if not shard.is_copy):
        is_optimized = optimizer is not None and shard.is_trained
        is_spread = is_optimized and engine.config.optim.is_distributed
        # Replicas take turns, which spreads the writing over them.
        replicas = shard.replicas(groups)
        is_my_turn = is_spread or number % replicas.size() == replicas.rank()
        is_duplicate = not is_my_turn or (shard.dim is None and groups.tensor.rank() > 0)
        if is_duplicate or (kind != "weight" and shard not in with_state):
            continue
        if optimizer is not None and is_optimized:
            held[shard.name] = HeldTensor(shard.whole_shape, optimizer.pieces(shard, kind))
        else:
            exact = engine.loaded_from(shard.name, shard.whole_shape)
            held[shard.name] = HeldTensor(shard.whole_shape, shard.unrounded(exact))
    return held


def with_whole_tensors(
    held: dict[str, HeldTensor], action: Callable[[dict[str, LazyTensor]], T], group: ProcessGroup
) -> T:
    """Call `action` on rank 0 with the whole tensors. The other ranks send each block as it is read."""
    own = [(name, tensor.shape, piece) for name, tensor in held.items() for piece in tensor.pieces]
    places = gather_objects([(name, shape, piece.offsets, piece.tensor.shape) for name, shape, piece in own], group)

    def act() -> T:
        pieces: dict[tuple[str, torch.Size], list[TensorSlice]] = {}
        for rank, of_rank in enumerate(places):
            for number, (name, whole_shape, offsets, shape) in enumerate(of_rank):
                remote = LazyTensor(shape, torch.float32, partial(_fetch, group, rank, number))
                pieces.setdefault((name, whole_shape), []).append(
                    TensorSlice(offsets, remote) if rank else own[number][2]
                )
        try:
            return action({name: assembled(shape, each) for (name, shape), each in pieces.items()})
        finally:
            for rank in range(1, group.size()):
                dist.send(torch.full([_REQUEST_LENGTH], _DONE), group=group, group_dst=rank)

    if group.rank() > 0:
        _serve([piece.tensor for _, _, piece in own], group)
    return on_first_rank(act, group)


def _fetch(group: ProcessGroup, rank: int, number: int, box: Box) -> Tensor:
    request = [number, *(end for side in box for end in (side.start, side.stop))]
    dist.send(torch.tensor(request + [0] * (_REQUEST_LENGTH - len(request))), group=group, group_dst=rank)
    block = torch.empty(shape_of(box), dtype=torch.float32)
    dist.recv(block, group=group, group_src=rank)
    return block


def _serve(tensors: list[LazyTensor], group: ProcessGroup) -> None:
    request = torch.empty(_REQUEST_LENGTH, dtype=torch.long)
    while True:
        dist.recv(request, group=group, group_src=0)
        number, *ends = request.tolist()
        if number == _DONE:
            return
        box = tuple(map(slice, ends[::2], ends[1::2]))[: len(tensors[number].shape)]
        dist.send(tensors[number].read(box).cpu().contiguous(), group=group, group_dst=0)
