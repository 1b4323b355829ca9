"""One rank's part of a network: building it, loading its weights and calling it directly."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isotron.configs.architecture import Architecture
from isotron.configs.layout import Layout
from isotron.configs.model import ModelConfig
from isotron.convert.lazy import LazyTensor, assembled
from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.splitter import unweighted_batch
from isotron.data.samples import Sample
from isotron.errors import IsotronError
from isotron.nn.dropout import DropoutSites
from isotron.nn.feed_forward import Routing, connect_routers
from isotron.nn.kernel_checks.selection import check_kernels
from isotron.nn.kernels import forked_rng, kernel_rng, kernels_on
from isotron.nn.layers import Backend, Stage
from isotron.nn.lora import add_adapters
from isotron.parallel.data_parallel import DataParallel
from isotron.parallel.groups import Groups, all_gather_objects
from isotron.parallel.patches import allocate_scratch_buffer, cuda_tensor_methods, megatron_on
from isotron.parallel.shards import Shard, WeightSource, find_shards
from isotron.process_state import quietly


class LocalModel:
    """This rank's chunks of a network, and their shards of the weights."""

    def __init__(
        self,
        build_chunk: Callable[[Stage], nn.Module],
        config: ModelConfig,
        architecture: Architecture,
        groups: Groups,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.config = config = replace(config, optim=config.optim.on_replicas(groups.replicas.size()))
        self.architecture = architecture
        self.groups = groups
        with kernels_on(device, dtype):
            installed = Backend.choose(config, device.type, dtype)
            self.backend = check_kernels(installed, config, architecture, groups, device, dtype)
        self._checked_for = device, dtype
        self.chunks = _build_chunks(build_chunk, Stage(config, groups, dtype, self.backend), device).to(device, dtype)
        self.shards = find_shards(self.chunks, architecture.vocab_size, groups.tensor)
        self.scheduled: list[Any] = list(self.chunks)
        """The chunks as megatron-core's schedule calls them. For training they are wrapped in `DataParallel`."""
        self._dropout = DropoutSites(self.chunks, groups.tensor)
        self._routing = connect_routers(self.chunks)
        if config.sequence_parallel:
            allocate_scratch_buffer()

    @property
    def device(self) -> torch.device:
        return self.shards[0].parameter.device  # Not cached, because a user may move the model.

    @property
    def dtype(self) -> torch.dtype:
        return self.shards[0].parameter.dtype

    @property
    def hidden_size(self) -> int:
        return self.scheduled[0].config.hidden_size

    @torch.no_grad()
    def load(
        self,
        source: WeightSource,
        is_in_base: Callable[[str], bool],
        resumed: WeightSource | None = None,
        will_train: bool = False,
    ) -> None:
        """Load the weights from `source`, or from the checkpoint `resumed` where that stores them.

        A weight is left out of checkpoints and saved models if it is frozen and `is_in_base` is true of its name.
        """
        self.loaded_from = source
        self.stored_shards = [shard for shard in self.shards if shard.is_trained or not is_in_base(shard.name)]
        self._resumed = resumed
        self._exact: dict[Shard, Tensor] = {}
        stored = set(self.stored_shards)
        # With the distributed optimizer, a rank needs only its own range in fp32, and reads that later.
        keeps_fp32 = will_train and self.dtype != torch.float32 and not self.config.optim.is_distributed
        for shard in self.shards:
            whole = source(shard.name, shard.whole_shape)
            if resumed is not None and shard in stored:
                whole = resumed(shard.name, shard.whole_shape)
            if shard.is_trained and keeps_fp32 and whole.dtype != self.dtype:
                self._exact[shard] = shard.cut(whole, torch.float32)
                shard.parameter.copy_(self._exact[shard])
            else:
                shard.fill(whole)

    def take_exact(self, shard: Shard) -> LazyTensor:
        """Return a trained weight's unrounded value for its fp32 master, and free the copy that `load` kept."""
        if (local := self._exact.pop(shard, None)) is not None:
            return assembled(shard.whole_shape, shard.pieces(local.view(-1)))
        return (self._resumed or self.loaded_from)(shard.name, shard.whole_shape)

    def gather(self, shards: Sequence[Shard], local_value: Callable[[Shard], Tensor]) -> dict[str, Tensor]:
        """Gather whole fp32 tensors on rank 0's host, to compare gradients. All ranks must call it together."""
        groups = self.groups
        collects = groups.replicas.rank() == 0 and groups.tensor.rank() == 0
        whole = {}
        for shard in (each for each in shards if not each.is_copy):
            tensor = shard.join(local_value(shard).detach().float())
            if collects:
                whole[shard.name] = tensor.to("cpu", copy=True)
        if not collects:
            return {}

        pipeline = groups.pipeline
        shapes_by_stage = all_gather_objects({name: tensor.shape for name, tensor in whole.items()}, pipeline)
        if pipeline.rank() > 0:
            for tensor in whole.values():
                dist.send(tensor.to(self.device), group=pipeline, group_dst=0)
            return {}
        for stage, shapes in enumerate(shapes_by_stage[1:], start=1):
            for name, shape in shapes.items():
                received = torch.empty(shape, device=self.device)
                dist.recv(received, group=pipeline, group_src=stage)
                whole[name] = received.cpu()
        return whole

    def with_gradient_buffers(self) -> list[DataParallel]:
        """Wrap the chunks for training, which allocates their gradient buffers. Later calls reuse them."""
        if not isinstance(self.scheduled[0], DataParallel):
            on_cuda = self.device.type == "cuda"
            with megatron_on(self.device):
                self.scheduled = [DataParallel(chunk, self.config.optim, self.groups, on_cuda) for chunk in self.chunks]
            # The schedule delays the gradient reduction until each chunk's last micro-batch.
            no_syncs = [chunk.no_sync for chunk in self.scheduled]
            self.scheduled[0].config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]
        return self.scheduled

    def wait_for_weights(self) -> None:
        """Wait for the all-gather that follows an update. Call this before reading weights outside a forward pass."""
        for chunk in self.scheduled:
            if isinstance(chunk, DataParallel):
                chunk.wait_for_weights()

    def set_up_micro_batch(self, batch: MicroBatch, dropout_seed: int | None, routing: Routing | None = None) -> None:
        """Give the dropout layers and the routers what they need for the next forward pass."""
        self._routing.value = routing
        if dropout_seed is not None:
            self._dropout.draw_for(batch, dropout_seed)

    def logits(self, samples: Sequence[Sample]) -> Any:
        """Compute the network's full output, with a padded row for each sample."""
        network = self._whole_network()
        batch = unweighted_batch(samples).to(self.device)
        with self._running(), ExitStack() as stack:
            if network.training:
                seed = int(torch.randint(2**62, ()))
                stack.enter_context(kernel_rng(seed, self.groups, self.device))
                self.set_up_micro_batch(batch, seed)
            return network.logits(batch)

    @contextmanager
    def inference(self) -> Iterator[Any]:
        """Yield the network for direct calls, without gradients or dropout."""
        network = self._whole_network()
        with self.evaluating():
            yield network

    def _whole_network(self) -> Any:
        if self.groups.pipeline.size() > 1 or self.groups.context.size() > 1 or self.config.sequence_parallel:
            raise IsotronError(
                "This needs a layout without pipeline, context or sequence parallelism. Save and restore the model."
            )
        self.wait_for_weights()
        return self.chunks[0]

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Select the kernels for the model's current device and dtype."""
        device = self.device
        dtype = self.dtype
        with kernels_on(device, dtype):
            if self._checked_for != (device, dtype):  # The user has moved or cast the model.
                check_kernels(Backend(), self.config, self.architecture, Groups.alone(), device, dtype)
                self._checked_for = device, dtype
            try:
                yield
            finally:
                self._routing.value = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        # Only sequence parallelism needs the random state here: it forks that state even without dropout.
        rng = kernel_rng(0, self.groups, self.device) if self.config.sequence_parallel else nullcontext()
        with torch.no_grad(), self._running(), rng:
            was_training = self.chunks[0].training
            try:
                self.chunks.eval()
                yield
            finally:
                self.chunks.train(was_training)


def _build_chunks(build_chunk: Callable[[Stage], nn.Module], first: Stage, device: torch.device) -> nn.ModuleList:
    """Build this rank's chunks, with uninitialized weights."""
    stages = [replace(first, chunk=chunk) for chunk in range(first.settings.chunks_per_rank)]
    with megatron_on(device), cuda_tensor_methods(device), forked_rng(device), quietly():
        chunks = nn.ModuleList(map(build_chunk, stages))
        if lora := first.settings.peft.lora:
            for chunk in chunks:
                add_adapters(chunk, lora, first.groups.tensor)
    return chunks


def shards_without_storage(
    build_chunk: Callable[[Stage], nn.Module], config: ModelConfig, vocab_size: int
) -> list[Shard]:
    """List the unsplit network's weights, whatever the layout in `config`, without allocating them."""
    stage = Stage(replace(config, **vars(Layout())), Groups.alone(), torch.float32, Backend())
    with torch.device("meta"), _OnMeta():
        return find_shards(_build_chunks(build_chunk, stage, torch.device("cpu")), vocab_size, stage.groups.tensor)


class _OnMeta(TorchFunctionMode):
    """Moves new tensors to the meta device. megatron-core names its weights' device, which overrides a default."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **kwargs | {"device": "meta"} if func in (torch.empty, torch.zeros) else kwargs)
