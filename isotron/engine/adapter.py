"""Lets megatron-core, which is written for CUDA and a default process group, run without either.

torch itself is never changed. While one of our calls lasts, the name `torch` inside megatron-core's modules
is bound to a stand-in that answers the few CUDA calls from the CPU, and some of their functions to our CPU kernels.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from isotron.engine import cpu_kernels, mcore
from isotron.engine.groups import Groups

_CPU = torch.device("cpu")
_binding = threading.RLock()


@contextmanager
def megatron_on(device: torch.device) -> Iterator[None]:
    """Wraps every call into megatron-core. On CUDA under a Trainer it does nothing."""
    on_cpu, alone = device.type == "cpu", not torch.distributed.is_initialized()
    if not on_cpu and not alone:
        yield
        return
    with _bound(_bindings(on_cpu, alone, len(sys.modules))):
        yield


def rebound(module: Any, **replacements: Any) -> AbstractContextManager[None]:
    return _bound([(vars(module), name, value) for name, value in replacements.items()])


@contextmanager
def groups_by_default(groups: Groups) -> Iterator[None]:
    """For constructors that forget to hand on their groups, and so ask `parallel_state`."""
    collection = groups.for_megatron()
    finder = "get_tensor_model_parallel_group_if_none"
    namespaces = [namespace for namespace in _megatron_namespaces(len(sys.modules)) if finder in namespace]
    with (
        _bound([(namespace, finder, lambda *args, **kwargs: groups.tensor) for namespace in namespaces]),
        patch.object(mcore.ProcessGroupCollection, "use_mpu_process_groups", lambda *args, **kwargs: collection),
    ):
        yield


def environment_left_alone() -> AbstractContextManager[None]:
    """Newer versions set Transformer Engine's variables through a function, where `Network` overrides a method."""
    name, namespaces = "set_attention_backend", _megatron_namespaces(len(sys.modules))
    return _bound([(namespace, name, lambda config: None) for namespace in namespaces if name in namespace])


def cuda_tensor_methods(device: torch.device) -> AbstractContextManager[Any]:
    """For the few places that call `.cuda()` or compare `.type()`. It slows every torch call, so keep it short."""
    return _CudaTensorMethods() if device.type == "cpu" else nullcontext()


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
    names: dict[str, Any] = {"torch": _stand_in(on_cpu, alone), "bias_swiglu_impl": cpu_kernels.swiglu}
    if on_cpu:
        names |= {
            "_set_cuda_rng_state": _set_rng_state,
            "linear_with_grad_accumulation_and_async_allreduce": cpu_kernels.linear,
            "linear_with_frozen_weight": cpu_kernels.linear,
            "apply_rotary_pos_emb": cpu_kernels.rotate,
            # Wherever Apex or Transformer Engine is installed, megatron-core would take their CUDA kernels for these.
            "Adam": torch.optim.AdamW,
            "USING_PYTORCH_OPTIMIZER": True,
            "multi_tensor_applier": mcore.utils.local_multi_tensor_applier,
            "l2_norm_impl": mcore.utils.local_multi_tensor_l2_norm,
            "multi_tensor_scale_impl": mcore.utils.local_multi_tensor_scale,
        }
    namespaces = _megatron_namespaces(modules_imported)
    bindings = [(each, name, value) for each in namespaces for name, value in names.items() if name in each]
    lookup = _Overlay(torch.nn.functional, embedding=cpu_kernels.embedding)
    return [*bindings, (vars(mcore.tensor_parallel.layers), "F", lookup)] if on_cpu else bindings


@cache
def _stand_in(on_cpu: bool, alone: bool) -> _Overlay:
    replacements = _cpu_replacements() if on_cpu else {}
    if alone:  # Until torch.distributed is initialised, megatron-core discards the groups that it is given.
        replacements["distributed"] = _Overlay(torch.distributed, is_initialized=lambda: True, get_rank=_rank)
    return _Overlay(torch, **replacements)


def _cpu_replacements() -> dict[str, Any]:
    # The CPU's generator plays the part of the GPU's, which leaves nobody to play the CPU's.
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
        "norm": cpu_kernels.norm,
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
        originals = [(namespace, name, namespace[name]) for namespace, name, _ in bindings]
        try:
            for namespace, name, value in bindings:
                namespace[name] = value
            yield
        finally:
            for namespace, name, value in originals:
                namespace[name] = value
