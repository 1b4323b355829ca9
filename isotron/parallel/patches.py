"""Every patch to megatron-core, and every use of its private names. A patch whose target is gone raises an error.

megatron-core is written for CUDA and a default process group. For as long as one of our calls lasts, its modules see
a stand-in for `torch` that needs neither, and our kernels in place of some of its own. torch itself is never changed.
"""

import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotron.errors import IsotronError
from isotron.parallel import mcore

Binding = tuple[dict[str, Any], str, Any]
"""A namespace, a name in it, and the value that the name has for a while."""
TensorShape = tuple[int, ...]

_CPU = torch.device("cpu")
_ABSENT = object()
_binding = threading.RLock()


def _require(owner: Any, name: str) -> None:
    if not hasattr(owner, name):
        raise _missing(owner, name)


@cache
def _require_in_source(module: str, name: str) -> None:
    """Check for a name that need not exist at run time: a field that is set later, or an optional import."""
    if not re.search(rf"\b{name}\b", inspect.getsource(_module(module))):
        raise _missing(_module(module), name)


def _missing(owner: Any, name: str) -> IsotronError:
    where = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
    return IsotronError(
        f"Isotron patches {where}.{name}, which megatron-core {version('megatron-core')} does not have. "
        "Install a version of megatron-core that Isotron requires."
    )


def _module(name: str) -> Any:
    """Return a module of megatron-core. Importing `mcore` has loaded all that are patched."""
    if (module := sys.modules.get(f"megatron.core.{name}")) is None:
        raise _missing("megatron.core", name)
    return module


@contextmanager
def _bound(bindings: Sequence[Binding]) -> Iterator[None]:
    with _binding:
        originals = [(namespace, name, namespace.get(name, _ABSENT)) for namespace, name, _ in bindings]
        try:
            for namespace, name, value in bindings:
                namespace[name] = value
            yield
        finally:
            for namespace, name, value in originals:
                if value is _ABSENT:
                    del namespace[name]
                else:
                    namespace[name] = value


def rebound(owner: Any, **replacements: Any) -> AbstractContextManager[None]:
    """Replace attributes of a module or an object until the block ends."""
    return _bound(_attributes(owner, replacements))


def _attributes(owner: Any, replacements: Mapping[str, Any]) -> list[Binding]:
    for name in replacements:
        _require(owner, name)
    return [(vars(owner), name, value) for name, value in replacements.items()]


def _everywhere(replacements: Mapping[str, Any]) -> list[Binding]:
    """Bind each `module.name` in that module, which must have it, and in the other modules that have that name."""
    bindings = []
    for target, value in replacements.items():
        module, _, name = target.rpartition(".")
        _require(_module(module), name)
        bindings += [(namespace, name, value) for namespace in _namespaces(len(sys.modules)) if name in namespace]
    return bindings


@cache
def _namespaces(modules_imported: int) -> list[dict[str, Any]]:
    """List megatron-core's modules that use torch. The argument renews the cache, because some are imported late."""
    namespaces = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("megatron.core")]
    return [namespace for namespace in namespaces if getattr(namespace.get("torch"), "__name__", "") == "torch"]


# Running without CUDA, and without a default process group.


def megatron_on(device: torch.device) -> AbstractContextManager[None]:
    """Let megatron-core run on `device`. Every call into it must be inside this block."""
    on_cpu = device.type == "cpu"
    alone = not torch.distributed.is_initialized()
    replacements: dict[str, Any] = {
        # Apex's or Transformer Engine's optimizer and copies would be more kernels to check.
        "optimizer.USING_PYTORCH_OPTIMIZER": True,
        "optimizer.optimizer.multi_tensor_applier": mcore.utils.local_multi_tensor_applier,
        "optimizer.optimizer.multi_tensor_scale_impl": mcore.utils.local_multi_tensor_scale,
        "distributed.param_and_grad_buffer._coalescing_manager": _coalescing,
    }
    if on_cpu or alone:
        replacements["utils.torch"] = _torch_stand_in(on_cpu, alone)
    if on_cpu:
        replacements["tensor_parallel.random._set_cuda_rng_state"] = lambda state, *_, **__: torch.set_rng_state(state)
    return _bound(_everywhere(replacements))


def default_tensor_group(group: Any) -> AbstractContextManager[None]:
    """Give `group` to linear layers that are built without one, as cross-attention's are."""
    return _bound(_everywhere({"utils.get_tensor_model_parallel_group_if_none": lambda *args, **kwargs: group}))


def allocate_scratch_buffer() -> None:
    """Create the global buffer that sequence-parallel layers use, without initializing `parallel_state`."""
    for name in ("_GLOBAL_MEMORY_BUFFER", "_set_global_memory_buffer"):
        _require(mcore.parallel_state, name)
    if mcore.parallel_state._GLOBAL_MEMORY_BUFFER is None:
        mcore.parallel_state._set_global_memory_buffer()


def cuda_tensor_methods(device: torch.device) -> AbstractContextManager[Any]:
    """Let CPU tensors answer `.cuda()` and `.type()` as CUDA's do. This slows every torch call, so keep it short."""
    return _CudaTensorMethods() if device.type == "cpu" else nullcontext()


class _CudaTensorMethods(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


class _Overlay:
    """A module with some of its attributes replaced."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self.__dict__.update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@cache
def _torch_stand_in(on_cpu: bool, alone: bool) -> _Overlay:
    replacements = _cpu_replacements() if on_cpu else {}
    if alone:  # Until torch.distributed is initialized, megatron-core discards the groups that it is given.
        distributed = _Overlay(torch.distributed, is_initialized=lambda: True, get_rank=lambda group=None: 0)
        replacements["distributed"] = distributed
    return _Overlay(torch, **replacements)


def _cpu_replacements() -> dict[str, Any]:
    # megatron-core saves and restores two generators, the GPU's and the CPU's. Here there is only one. It plays the
    # GPU's part, and the calls for the CPU's do nothing.
    random = _Overlay(torch.cuda.random, get_rng_state=lambda device=None: torch.get_rng_state())
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: _CPU,
        current_stream=torch.cpu.current_stream,
        stream=torch.cpu.stream,
        Stream=lambda *args, **kwargs: torch.cpu.Stream(),
        synchronize=torch.cpu.synchronize,
        is_current_stream_capturing=lambda: False,
        random=random,
        get_rng_state=random.get_rng_state,
        manual_seed=torch.default_generator.manual_seed,
    )
    factories = ("arange", "empty", "full", "ones", "tensor", "zeros")
    return {
        **{name: _on_cpu(getattr(torch, name)) for name in factories},
        "cuda": cuda,
        "get_rng_state": lambda: torch.zeros(0),
        "set_rng_state": lambda state: None,
    }


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(factory)
    def create(*args: Any, **kwargs: Any) -> Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


# Kernels and layers.


def with_kernels(
    swiglu: Callable[[Tensor], Tensor],
    rotate: Callable[[Tensor, Tensor], Tensor],
    add_matmul: Callable[[Tensor, Tensor, Tensor], Tensor],
    embedding: Callable[[Tensor, Tensor], Tensor],
    linear: Callable[..., Tensor] | None,
) -> AbstractContextManager[None]:
    """Make megatron-core's layers call these functions. Without a `linear`, they keep their own."""

    def biased_swiglu(both: Tensor, bias: Tensor | None, *_: Any, **__: Any) -> Tensor:
        return swiglu(both if bias is None else both + bias)

    def add_weight_gradient(inputs: Tensor, output_grad: Tensor, total: Tensor) -> None:
        add_matmul(output_grad.flatten(0, -2).T, inputs.flatten(0, -2).T, total)

    replacements = {
        "transformer.mlp.bias_swiglu_impl": biased_swiglu,
        "transformer.attention.apply_rotary_pos_emb": lambda heads, angles, *_, **__: rotate(heads, angles),
    }
    if linear:
        replacements["tensor_parallel.layers.linear_with_grad_accumulation_and_async_allreduce"] = linear
        replacements["tensor_parallel.layers.linear_with_frozen_weight"] = linear
    layers = mcore.tensor_parallel.layers
    lookup = _attributes(layers, {"F": _Overlay(torch.nn.functional, embedding=embedding)})
    _require_in_source("tensor_parallel.layers", "fused_weight_gradient_mlp_cuda")
    apex = vars(layers), "fused_weight_gradient_mlp_cuda", SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
    return _bound([*_everywhere(replacements), *lookup, apex])


def accumulating_in_place(layers: Sequence[Any]) -> AbstractContextManager[None]:
    """Make these linear layers add their weights' gradients to DDP's buffer as they compute them.

    The config's key for this would demand Apex, and would break a backward pass that has no buffer.
    """
    bindings: list[Binding] = []
    for layer in layers:
        is_transformer_engine = hasattr(layer, "fuse_wgrad_accumulation")
        name = "fuse_wgrad_accumulation" if is_transformer_engine else "gradient_accumulation_fusion"
        bindings += _attributes(layer, {name: True})
    return _bound(bindings)


def relative_position_buckets(distances: Tensor, *settings: Any) -> Tensor:
    """Return T5's bucket for each distance. `settings` are bidirectional, the buckets and the largest distance."""
    _require(mcore.RelativePositionEmbedding, "_relative_position_bucket")
    return mcore.RelativePositionEmbedding._relative_position_bucket(None, distances, *settings)


def recomputing(chunks: torch.nn.ModuleList, layers: int) -> AbstractContextManager[None]:
    """Recompute the first `layers` layers of each stack in the backward pass. With 0, the config's keys apply."""
    settings = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": layers}
    blocks = [module for module in chunks.modules() if isinstance(module, mcore.TransformerBlock)]
    # megatron-core reads these in each forward pass. A network's config may be that of a stack on another stage.
    configs = [module.config for module in (*chunks, *blocks) if layers]
    return _bound([binding for config in configs for binding in _attributes(config, settings)])


# The pipeline, DDP and the optimizer.


class Communicator(mcore.p2p_communication.P2PCommunicator):
    """Tells a pipeline stage the shape of each tensor that it will receive. Packing makes them all different.

    megatron-core would send the shapes ahead of the tensors. That makes the host wait for the device, and it
    deadlocks the interleaved schedule. Every stage has the micro-batches, so nothing needs to be sent.
    """

    def __init__(self, group: Any, config: Any, shapes: Sequence[TensorShape]) -> None:
        _require(mcore.p2p_communication.P2PCommunicator, "_communicate_shapes")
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
    """Repeat the shapes as the schedule does. It runs one micro-batch per stage through every chunk, then the next."""
    for start in range(0, len(shapes), stages):
        for _ in range(chunks):
            yield from shapes[start : start + stages]


class HookedDataParallel(mcore.DistributedDataParallel):
    """DDP that calls `on_gradient` in place of its own hook, which refuses kernels that return no gradient."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _require(mcore.DistributedDataParallel, "_make_backward_post_hook")
        _require_in_source("distributed.param_and_grad_buffer", "per_param_grad_ready_counts")
        super().__init__(*args, **kwargs)

    def on_gradient(self, parameter: Any) -> None:
        raise NotImplementedError

    def forget_gradient_counts(self) -> None:
        """Forget a failed step's gradients. megatron-core learns from the first step which ones to expect."""
        for bucket in self.bucket_groups:
            bucket.per_param_grad_ready_counts = {}

    def _make_backward_post_hook(self, parameter: Any) -> Callable[..., None]:
        return lambda *_: self.on_gradient(parameter)


def forget_failed_pass(network: Any) -> None:
    """Free the inputs, and so the activations, that newer versions keep on a layer during its forward pass."""
    for name in ("attn_norm_manager", "mlp_norm_manager"):
        if tuple(map(int, version("megatron-core").split(".")[:2])) >= (0, 21):
            _require_in_source("transformer.transformer_layer", name)
        for layer in network.modules():
            if hasattr(layer, name):
                setattr(layer, name, None)


@contextmanager
def _coalescing(group: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Coalesce collectives, but not gloo's gathers: two coalesced gathers that end at once corrupt the heap.

    gloo's threads store the last operation's name without a lock, and only that name is long enough to be on the heap.
    """
    with torch.distributed._coalescing_manager(group, *args, **kwargs) as manager:

        def gather(whole: Tensor, own: Tensor, group: Any, async_op: bool) -> None:
            work = group._allgather_base(whole, own)
            if async_op:
                manager.append(work)
            else:
                work.wait()

        is_gloo = torch.distributed.get_backend(group) == "gloo"
        with rebound(mcore.param_and_grad_buffer, dist_all_gather_func=gather) if is_gloo else nullcontext():
            yield manager


def take_over_optimizers(parts: list[Any]) -> Any:
    """Switch off the update and the loss scaler in each part of a chained optimizer. Return the scaler, if any.

    With its scaler, megatron-core would wait for the device to look for overflows. The gradient norm shows them too.
    """
    scaler = None
    for part in parts:
        if part.config.fp16:
            _require(part, "grad_scaler")
            scaler, part.grad_scaler = scaler or part.grad_scaler, None
        if part.optimizer:
            part.optimizer.step = lambda: None
    return scaler


def sharded_master_weight(parts: list[Any], parameter: Tensor) -> tuple[Tensor, int] | None:
    """Find this rank's range of a parameter in the distributed optimizer: its fp32 copy, and where it starts."""
    for part in parts:
        _require(part, "_get_model_param_range_map")
        if part.optimizer and parameter in part.model_param_group_index_map:
            group, position = part.model_param_group_index_map[parameter]
            start = part._get_model_param_range_map(parameter)["param"].start
            return part.param_groups[group]["params"][position], start
    return None
