"""Tells a pipeline stage the shape of each tensor it is about to receive, which packing makes different every time.

megatron-core would send the shapes ahead of the tensors. That makes the host wait for the device, and it
deadlocks the interleaved schedule. Every stage has the micro-batches, so nothing needs to be sent.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from isotron.parallel import mcore

TensorShape = tuple[int, ...]


class Communicator(mcore.p2p_communication.P2PCommunicator):
    def __init__(self, group: Any, config: Any, shapes: Sequence[TensorShape]) -> None:
        super().__init__(group, config)
        chunks = config.virtual_pipeline_model_parallel_size or 1
        # The very first chunk receives no activations, and the very last no gradients.
        self._activations = _in_schedule_order(shapes, group.size(), chunks - (group.rank() == 0))
        self._gradients = _in_schedule_order(shapes, group.size(), chunks - (group.rank() == group.size() - 1))

    def _communicate_shapes(
        self, tensor_send_next: object, tensor_send_prev: object, recv_prev: bool, recv_next: bool
    ) -> tuple[TensorShape, TensorShape]:
        return next(self._activations) if recv_prev else (), next(self._gradients) if recv_next else ()


def _in_schedule_order(shapes: Sequence[TensorShape], stages: int, chunks: int) -> Iterator[TensorShape]:
    """The schedule takes as many micro-batches as there are stages through every chunk, then the next ones."""
    for start in range(0, len(shapes), stages):
        for _ in range(chunks):
            yield from shapes[start : start + stages]
