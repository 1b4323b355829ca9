"""The output layer and cross-entropy, at supervised positions only and a tile at a time.

Logits are the largest tensor of a training step. A fixed amount of them is cached for the backward pass, which
recomputes the other tiles. The vocabulary may be split over tensor ranks, and its padding gets no probability.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from isotron.data.batching.micro_batches import Targets
from isotron.nn import kernels
from isotron.nn.cpu_kernels import matmul, soft_capped
from isotron.nn.heads import Scores
from isotron.nn.sublayer import FP32, Footprint
from isotron.nn.token_rows import TokenRows
from isotron.parallel import mcore
from isotron.parallel.groups import all_gather, with_summed_gradient

TILES = {"cpu": (512, 4096), "cuda": (4096, 16384)}
"""The positions and the vocabulary rows of a tile. On the CPU, a tile should fit the processor's cache."""
KEPT_BYTES = {"cpu": 2**27, "cuda": 2**29}
"""The bytes of logits cached for the backward pass. A cached tile saves one of its four matmuls."""


@dataclass(frozen=True)
class OutputLayer:
    """Everything that turns hidden states into logits. `weight` is this rank's rows of the padded vocabulary."""

    weight: Tensor
    vocab_size: int
    group: ProcessGroup
    bias: Tensor | None = None
    cap: float | None = None
    token_rows: TokenRows | None = None
    """The trained rows of an otherwise frozen weight."""

    @property
    def first_id(self) -> int:
        return self.group.rank() * len(self.weight)

    def logits(self, hidden: Tensor) -> Tensor:
        flat = _shared_by(self.group, hidden).flatten(0, -2)
        logits = matmul(flat, self.weight)
        if (updates := self._updates(flat)) is not None:
            logits = logits.index_add(1, self.trained_columns(slice(0, len(self.weight)))[1], updates)
        logits = logits.unflatten(0, hidden.shape[:-1])
        logits = logits if self.bias is None else logits + self.bias
        whole = mcore.tensor_parallel.gather_from_tensor_model_parallel_region(logits, self.group)
        return soft_capped(whole[..., : self.vocab_size], self.cap)

    def score(self, hidden: Tensor, targets: Targets) -> Scores:
        """Score the targets, given their hidden states `[targets, hidden]`."""
        hidden = _shared_by(self.group, hidden)
        room = KEPT_BYTES.get(hidden.device.type, KEPT_BYTES["cuda"]) if torch.is_grad_enabled() else 0
        inputs = hidden, self.weight, self.bias, self._updates(hidden)
        losses, correct = _ChunkedCrossEntropy.apply(self, targets.labels, room, *inputs)
        return Scores(-losses, correct)

    def trained_columns(self, rows: slice) -> tuple[slice, Tensor]:
        """Locate a tile's tokens that have trained rows, both among this rank's updates and within the tile."""
        assert self.token_rows is not None
        start = self.first_id + rows.start
        skipped = self.token_rows.between(0, self.first_id).stop
        found = self.token_rows.between(start, self.first_id + rows.stop)
        return slice(found.start - skipped, found.stop - skipped), self.token_rows.ids[found] - start

    def _updates(self, hidden: Tensor) -> Tensor | None:
        """Compute what this rank's trained rows add to the logits of their tokens, `[positions, rows]`."""
        if self.token_rows is None:
            return None
        own = self.token_rows.between(self.first_id, self.first_id + len(self.weight))
        return torch.nn.functional.linear(hidden, with_summed_gradient(self.token_rows.update, self.group)[own])


def output_footprint(
    targets: float, hidden_size: int, own_rows: float, itemsize: int, device_type: str, trains: bool
) -> Footprint:
    """Estimate the memory of `OutputLayer.score` on a rank that holds `own_rows` of the vocabulary."""
    most_positions, most_rows = TILES[device_type]
    rows = min(most_rows, own_rows)
    tile = min(most_positions, targets) * rows
    working = targets * hidden_size * FP32 + 2 * tile * itemsize
    if device_type == "cpu":
        working += tile * FP32 + 2 * rows * hidden_size * itemsize
    cached = min(KEPT_BYTES[device_type], targets * own_rows * itemsize) if trains else 0
    return Footprint(targets * hidden_size * itemsize + cached, working)


def at_targets(hidden: Tensor, targets: Targets) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, targets.index)


def _shared_by(group: ProcessGroup, hidden: Tensor) -> Tensor:
    """Sum the ranks' gradients. Call it right before the matmul: megatron-core 0.16 skips a non-contiguous gradient."""
    return mcore.tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: OutputLayer, labels: Tensor, room: int, *inputs: Any) -> tuple[Tensor, Tensor]:
        hidden, weight, bias, updates = inputs
        labels = labels - layer.first_id
        height, _ = TILES.get(hidden.device.type, TILES["cuda"])
        position_runs = ctx.position_runs = [slice(start, start + height) for start in range(0, len(hidden), height)]
        row_runs = ctx.row_runs = vocabulary_runs(layer.vocab_size, len(weight), layer.group.rank(), hidden.device)
        by_tile = hidden.new_zeros(max(len(row_runs), 1), len(hidden), 3, dtype=torch.float32)
        by_tile[..., 1] = torch.finfo(torch.float32).min  # Not -inf, which would make NaN on a rank of padding alone.
        ctx.kept = {}
        ctx.cap = layer.cap
        located = {} if updates is None else {rows.start: layer.trained_columns(rows) for rows in row_runs}
        ctx.updated = {start: place for start, place in located.items() if len(place[1])}
        for number, rows in enumerate(row_runs):
            columns = labels - rows.start
            for positions in position_runs:
                logits = _tile(ctx, hidden, weight, bias, updates, positions, rows)
                if logits.nbytes <= room:
                    room -= logits.nbytes
                    ctx.kept[rows.start, positions.start] = logits.clone()
                by_tile[number, positions] = kernels.tile_statistics(logits, columns[positions])
        statistics = _merged(torch.stack(all_gather(_merged(by_tile), layer.group)))

        ctx.save_for_backward(hidden, weight, bias, updates, labels, statistics)
        ctx.buffer = getattr(weight, "main_grad", None)
        of_label, highest, mass = statistics.T
        correct = of_label >= highest
        ctx.mark_non_differentiable(correct)
        return mass.log() + (highest - of_label), correct

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, updates, labels, statistics = ctx.saved_tensors
        loss_grad = output_grads[0]
        buffer = ctx.buffer
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        if buffer is None and ctx.needs_input_grad[4]:  # Otherwise tiles go straight into DDP's buffer.
            buffer = torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[5] else None
        updates_grad = None if updates is None else torch.zeros_like(updates)
        for rows in ctx.row_runs:
            columns = labels - rows.start
            for positions in ctx.position_runs:
                logits = ctx.kept.pop((rows.start, positions.start), None)  # Its gradient overwrites it.
                if logits is None:
                    logits = _tile(ctx, hidden, weight, bias, updates, positions, rows)
                slope = None if ctx.cap is None else 1 - (logits.float() / ctx.cap).square_()
                grad = kernels.tile_gradient(logits, columns[positions], statistics[positions], loss_grad[positions])
                if slope is not None:
                    grad.mul_(slope)
                if bias_grad is not None:
                    bias_grad[rows] += grad.sum(0, dtype=torch.float32)
                if updates_grad is not None and rows.start in ctx.updated:
                    among_updates, in_tile = ctx.updated[rows.start]
                    updates_grad[positions, among_updates] = grad.index_select(1, in_tile)
                kernels.add_matmul(grad, weight[rows].T, hidden_grad[positions])
                if buffer is not None:
                    kernels.add_matmul(grad.T, hidden[positions].T, buffer[rows])
        weight_grad = buffer if ctx.buffer is None else None
        return None, None, None, hidden_grad.to(hidden.dtype), weight_grad, bias_grad, updates_grad


def vocabulary_runs(vocab_size: int, rows_per_rank: int, rank: int, device: torch.device) -> list[slice]:
    """Cut a tensor rank's rows, without the padding, into tiles."""
    _, width = TILES.get(device.type, TILES["cuda"])
    real_rows = max(min(vocab_size - rank * rows_per_rank, rows_per_rank), 0)
    edges = {*range(0, real_rows, width), real_rows}
    if device.type == "cuda":  # cuBLAS's fast kernels need rows of a multiple of 16 bytes, so the rest is a tile.
        edges.add(real_rows - real_rows % 8)
    return [slice(start, stop) for start, stop in pairwise(sorted(edges))]


def _tile(
    ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, updates: Tensor | None, positions: slice, rows: slice
) -> Tensor:
    """Compute a tile of logits as the softmax sees them: with the trained rows' updates, and then capped."""
    logits = _logits(hidden[positions], weight, bias, rows)
    if updates is not None and rows.start in ctx.updated:
        among_updates, in_tile = ctx.updated[rows.start]
        logits.index_add_(1, in_tile, updates[positions, among_updates])
    return soft_capped(logits, ctx.cap)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
    logits = matmul(hidden, weight[rows])
    return logits if bias is None else logits.add_(bias[rows])


def _merged(statistics: Tensor) -> Tensor:
    """Merge the softmax statistics of several parts of the vocabulary, `[parts, positions, 3]`."""
    of_label, highest, mass = statistics.unbind(2)
    overall_highest = highest.amax(0)
    return torch.stack([of_label.sum(0), overall_highest, (mass * (highest - overall_highest).exp()).sum(0)], dim=1)
