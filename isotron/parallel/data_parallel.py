"""megatron-core's DDP, made safe to overlap with computation when ranks run different graphs.

Collectives must start in the same order on every rank. megatron-core starts each one when a module or a gradient
needs it, so a rank without images would start them in a different order from the rest.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from isotron.configs.model import OptimizerConfig
from isotron.parallel import mcore, patches
from isotron.parallel.groups import Groups


class DataParallel(patches.HookedDataParallel):
    """One chunk of a network, whose gradients are accumulated and reduced in fp32."""

    def __init__(self, chunk: Any, config: OptimizerConfig, groups: Groups, on_cuda: bool) -> None:
        by_default = on_cuda and groups.replicas.size() > 1
        overlaps_grads = by_default if config.overlap_grad_sync is None else config.overlap_grad_sync
        overlaps_params = by_default if config.overlap_param_sync is None else config.overlap_param_sync
        options = mcore.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=config.is_distributed,
            overlap_grad_reduce=overlaps_grads,
            overlap_param_gather=overlaps_params and config.is_distributed,
            bucket_size=config.bucket_cap_mb and max(int(config.bucket_cap_mb * 2**20 / 4), 1),
        )
        super().__init__(chunk.config, options, chunk, pg_collection=groups.for_megatron())
        self._linear_layers = [module for module in chunk.modules() if on_cuda and mcore.is_linear(module)]
        self._is_in_step = False
        self._reduced_last = set(self._buckets_of(chunk.optional_parameters()))
        self._ready_order: dict[Any, None] = {}
        self._reduction_order: list[Any] = []
        """The order in which the buckets' gradients became complete, in the latest step that ran to its end."""
        self.is_reducing = False
        """True once the backward pass is over and the last reductions have begun."""
        self._gathering: set[Any] = set()
        self._gather_order: list[Any] = []
        if options.overlap_param_gather:
            self._wait_by_layer(chunk)

    @contextmanager
    def training_step(self) -> Iterator[None]:
        self.zero_grad_buffer()
        self._is_in_step = True
        self._ready_order = {}
        try:
            with patches.accumulating_in_place(self._linear_layers):
                yield
            self._reduction_order = list(self._ready_order)
        except BaseException:
            self.forget_gradient_counts()
            raise
        finally:
            self._is_in_step = self.is_reducing = False

    def on_gradient(self, parameter: Any) -> None:
        """Add a gradient to the buffer, unless a kernel has already done so, and report it to its bucket."""
        if parameter.grad is not None and not parameter.grad_added_to_main_grad:
            parameter.main_grad.add_(parameter.grad)
        parameter.grad = None
        bucket = self.param_to_bucket_group[parameter]
        # A bucket whose gradients are never reported is reduced when the backward pass is over.
        if self._is_in_step and self.ddp_config.overlap_grad_reduce and bucket not in self._reduced_last:
            bucket.register_grad_ready(parameter)
            self._ready_order.pop(bucket, None)
            self._ready_order[bucket] = None

    def scale_loss_with(self, scale: Callable[[Tensor], Tensor]) -> None:
        self.config.grad_scale_func = scale

    def finish_grad_sync(self, *args: Any, **kwargs: Any) -> None:
        self.is_reducing = True
        super().finish_grad_sync(*args, **kwargs)

    def join_reductions(self) -> None:
        """Join the reductions that the other ranks will start, in their order, after this rank's pass has failed."""
        self.wait_for_weights()  # Finishing a reduction makes megatron-core forget that a gather is under way.
        for bucket in self._reduction_order:
            if bucket.grad_reduce_handle is None:
                bucket.start_grad_sync()
        self.finish_grad_sync()

    def start_gathering_weights(self) -> None:
        """Start all gathers of the updated weights, so that reading the weights later needs no other rank."""
        for bucket in self._gather_order:
            bucket.start_param_sync()
        self._gathering = set(self._gather_order)

    def wait_for_weights(self) -> None:
        self._wait_for(self._gather_order)

    def _wait_by_layer(self, chunk: nn.Module) -> None:
        """Replace megatron-core's hook on each module, which misses weights that are read without calling it."""
        self.disable_forward_pre_hook(param_sync=False)
        layers = [module for module in chunk.modules() if isinstance(module, mcore.TransformerLayer)]
        in_layers = {parameter for layer in layers for parameter in layer.parameters()}
        needs = {chunk: self._buckets_of(each for each in chunk.parameters() if each not in in_layers)}
        needs |= {layer: self._buckets_of(layer.parameters()) for layer in layers}
        for module, buckets in needs.items():
            module.register_forward_pre_hook(partial(self._wait_for, buckets))
        self._gather_order = list(dict.fromkeys(bucket for buckets in needs.values() for bucket in buckets))

    def _wait_for(self, buckets: Iterable[Any], *hook_arguments: Any) -> None:
        for bucket in buckets:
            if bucket in self._gathering:
                bucket.finish_param_sync(skip_next_bucket_dispatch=True)
                self._gathering.remove(bucket)

    def _buckets_of(self, parameters: Iterable[nn.Parameter]) -> list[Any]:
        return list(dict.fromkeys(self.param_to_bucket_group[each] for each in parameters if each.requires_grad))
