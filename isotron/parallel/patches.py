"""Lets megatron-core, which is written for CUDA and a default process group, run without either.

torch itself is never changed. While one of our calls lasts, the name `torch` inside megatron-core's modules
is bound to a stand-in that answers the few CUDA calls from the CPU, and some of their functions to our kernels.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from isotron.nn import cpu_kernels, kernels
from isotron.parallel import mcore

_CPU = torch.device("cpu")
_ABSENT = object()
_binding = threading.RLock()


@contextmanager
def megatron_on(device: torch.device) -> Iterator[None]:
    """Wraps every call into megatron-core."""
    on_cpu = device.type == "cpu"
    alone = not torch.distributed.is_initialized()
    with _bound(_bindings(on_cpu, alone, len(sys.modules))):
        yield


def rebound(module: Any, **replacements: Any) -> AbstractContextManager[None]:
    return _bound([(vars(module), name, value) for name, value in replacements.items()])


def default_tensor_group(group: Any) -> AbstractContextManager[None]:
    """Give `group` to linear layers that are built without one, as cross-attention's are."""
    finder = "get_tensor_model_parallel_group_if_none"
    namespaces = [namespace for namespace in _megatron_namespaces(len(sys.modules)) if finder in namespace]
    return _bound([(namespace, finder, lambda *args, **kwargs: group) for namespace in namespaces])


def environment_left_alone() -> AbstractContextManager[None]:
    """Newer versions set Transformer Engine's variables through a function, where `Network` overrides a method."""
    name = "set_attention_backend"
    namespaces = _megatron_namespaces(len(sys.modules))
    return _bound([(namespace, name, lambda config: None) for namespace in namespaces if name in namespace])


def cuda_tensor_methods(device: torch.device) -> AbstractContextManager[Any]:
    """For the few places that call `.cuda()` or compare `.type()`. It slows every torch call, so keep it short."""
    return _CudaTensorMethods() if device.type == "cpu" else nullcontext()


def take_over_optimizers(parts: list[Any]) -> Any:
    """Switch off the update and the loss scaler in each part of a chained optimizer. Return the scaler, if any.

    With its scaler, megatron-core would wait for the device to look for overflows. The gradient norm shows them too.
    """
    scaler = getattr(parts[0], "grad_scaler", None)
    for part in parts:
        part.grad_scaler = None
        if part.optimizer:
            part.optimizer.step = lambda: None
    return scaler


def sharded_master_weight(parts: list[Any], parameter: torch.Tensor) -> tuple[torch.Tensor, int] | None:
    """Find this rank's range of a parameter in the distributed optimizer: its fp32 copy, and where it starts."""
    for part in parts:
        if part.optimizer and parameter in part.model_param_group_index_map:
            group, position = part.model_param_group_index_map[parameter]
            start = part._get_model_param_range_map(parameter)["param"].start
            return part.param_groups[group]["params"][position], start
    return None


class _CudaTensorMethods(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


class _Overlay:
    """A module with some of its attributes replaced."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self.__dict__.update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@cache
def _bindings(on_cpu: bool, alone: bool, modules_imported: int) -> list[tuple[dict[str, Any], str, Any]]:
    names: dict[str, Any] = {
        "bias_swiglu_impl": _swiglu,
        "apply_rotary_pos_emb": _rotate,
        # torch's own optimizer is fused too, so Apex's or Transformer Engine's would be one more kernel to check.
        "Adam": torch.optim.AdamW,
        "USING_PYTORCH_OPTIMIZER": True,
        "multi_tensor_applier": mcore.utils.local_multi_tensor_applier,
        "multi_tensor_scale_impl": mcore.utils.local_multi_tensor_scale,
        "_coalescing_manager": _coalescing,
    }
    if on_cpu or alone:
        names["torch"] = _stand_in(on_cpu, alone)
    if on_cpu:
        names |= {
            "_set_cuda_rng_state": _set_rng_state,
            "linear_with_grad_accumulation_and_async_allreduce": cpu_kernels.linear,
            "linear_with_frozen_weight": cpu_kernels.linear,
        }
    namespaces = _megatron_namespaces(modules_imported)
    layers = vars(mcore.tensor_parallel.layers)
    return [
        *((each, name, value) for each in namespaces for name, value in names.items() if name in each),
        (layers, "F", _Overlay(torch.nn.functional, embedding=cpu_kernels.embedding)),
        (layers, "fused_weight_gradient_mlp_cuda", SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)),
    ]


@contextmanager
def _coalescing(group: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Over gloo, gathers are not coalesced. Two of those that end at once corrupt the heap.

    Its worker threads store the name of the last operation without a lock, and only that one's is long enough to be
    on the heap.
    """
    with torch.distributed._coalescing_manager(group, *args, **kwargs) as manager:

        def gather(whole: torch.Tensor, own: torch.Tensor, group: Any, async_op: bool) -> None:
            work = group._allgather_base(whole, own)
            if async_op:
                manager.append(work)
            else:
                work.wait()

        is_gloo = torch.distributed.get_backend(group) == "gloo"
        with rebound(mcore.param_and_grad_buffer, dist_all_gather_func=gather) if is_gloo else nullcontext():
            yield manager


def _swiglu(both: torch.Tensor, bias: torch.Tensor | None, *_: Any, **__: Any) -> torch.Tensor:
    return kernels.swiglu(both if bias is None else both + bias)


def _rotate(heads: torch.Tensor, angles: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return kernels.rotate(heads, angles)


def _add_weight_gradient(inputs: torch.Tensor, output_grad: torch.Tensor, total: torch.Tensor) -> None:
    """What megatron-core would ask of Apex."""
    kernels.add_product(output_grad.flatten(0, -2).T, inputs.flatten(0, -2).T, total)


@cache
def _stand_in(on_cpu: bool, alone: bool) -> _Overlay:
    replacements = _cpu_replacements() if on_cpu else {}
    if alone:  # Until torch.distributed is initialised, megatron-core discards the groups that it is given.
        replacements["distributed"] = _Overlay(torch.distributed, is_initialized=lambda: True, get_rank=_rank)
    return _Overlay(torch, **replacements)


def _cpu_replacements() -> dict[str, Any]:
    # megatron-core saves and restores two generators, the GPU's and the CPU's. Here there is only one, so it
    # answers as the GPU's, and the calls for the CPU's do nothing.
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


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


def _set_rng_state(new_state: torch.Tensor, device: int = -1, graph_safe: bool = False) -> None:
    torch.set_rng_state(new_state)


def _rank(group: Any = None) -> int:
    return 0


@cache
def _megatron_namespaces(modules_imported: int) -> list[dict[str, Any]]:
    """The argument only renews the cache, because megatron-core imports some modules late."""
    namespaces = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("megatron.core")]
    return [namespace for namespace in namespaces if getattr(namespace.get("torch"), "__name__", "") == "torch"]


@contextmanager
def _bound(bindings: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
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
