"""A GPU made of the CPU: the real CUDA branches run with real numbers, and what CUDA would object to is recorded.

Each storage is marked as being on the device, on the host, or pinned. Storages that torch makes out of sight, such as
the zeros in a backward formula, have no mark, and may meet either side.
"""

import logging
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist
from torch._C import TensorBase
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from isotron.engine import flops as matrix_rate
from isotron.nn import kernels
from isotron.nn.attention import blocks as attention_blocks
from isotron.nn.attention import core as attention
from isotron.nn.attention import plain as plain_attention
from isotron.nn.kernel_checks import selection
from isotron.parallel import mcore
from isotron.training.trainer import MegatronStrategy
from tests.support import pretend_kernels
from tests.support.pretend_triton import HAS_TRITON, interpreter, stand_ins

DEVICE, HOST, PINNED = "device", "host", "pinned"
_CUDA = torch.device("cuda", 0)
_FACTORIES = ["arange", "empty", "from_numpy", "full", "ones", "rand", "randint", "randn", "tensor", "zeros"]
_FACTORIES_THAT_FOLLOW = ["as_tensor", "empty_like", "full_like", "ones_like", "zeros_like"]
_READERS = {
    "_local_scalar_dense",
    "equal",
    "is_nonzero",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "_unique2",
    "bincount",
}
_MATMULS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "linear", "matmul"}
_INDEXERS = {"index", "index_put", "index_put_", "_index_put_impl_"}


@dataclass
class Record:
    faults: list = field(default_factory=list)
    """The operations that would raise on a GPU, or be very slow there."""
    waits: list = field(default_factory=list)
    """The places at which the host waited for the device."""
    operators: Counter = field(default_factory=Counter)
    """How often each of torch's operators has run on the device, views and allocations included."""


class _Here(threading.local):
    is_suspended = False


_record, _here = Record(), _Here()


@contextmanager
def pretend_gpu(capability=(9, 0), fp32_flash=False):
    """Yields the `Record`. Triton's kernels run in its interpreter, where it is installed.

    Plain code stands in for the attention kernels, which would take seconds a layer, until `stand_ins` is cleared.

    `fp32_flash` lets flash attention take fp32, which no GPU's does, so that its use can be held to fp32's tolerance.
    """
    _record.faults, _record.waits, _record.operators = [], [], Counter()
    pretend_kernels.calls.clear()
    # torch keeps this list for good, so it must be made of the real functions. With it, `with torch.device("cuda")`
    # reaches for a real GPU, and raises.
    _device_constructors()
    with ExitStack() as stack:
        for owner, replacements in _replacements(capability):
            stack.enter_context(patch.multiple(owner, create=True, **replacements))
        stack.enter_context(patch.dict(matrix_rate.MATRIX_SIZES, cuda=16))
        if fp32_flash:
            stack.enter_context(patch.object(selection, "_why_no_flash_attention", lambda *_: None))
            stack.enter_context(patch.object(pretend_kernels, "FLASH_DTYPES", [torch.float32]))
        stack.enter_context(patch.dict(stand_ins, pretend_kernels.TILED_ATTENTION))
        stack.enter_context(interpreter(as_a_kernel))
        stack.enter_context(_Dispatcher())
        stack.callback(_forget_kernels)
        yield _record


def _forget_kernels():
    attention._row_order.cache_clear()
    attention_blocks._cached_blocks.cache_clear()
    for kernel in vars(kernels).values():
        if isinstance(kernel, kernels.Kernel):
            kernel.trusted.clear()


def as_a_kernel(function, *args, **kwargs):
    """Calls code that stands in for a kernel: its arguments must be on the device, and what it does is hidden."""
    if any(_on_host(each) for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)):
        _fault("a host tensor in a kernel")
    with _suspended(), _disable_current_modes():
        result = function(*args, **kwargs)
    return _put(result, DEVICE) if isinstance(result, torch.Tensor) else result


@contextmanager
def _suspended():
    before, _here.is_suspended = _here.is_suspended, True
    try:
        yield
    finally:
        _here.is_suspended = before


def _place(tensor):
    return None if _here.is_suspended else getattr(TensorBase.untyped_storage(tensor), "place", None)


def _on_device(tensor):
    return _place(tensor) == DEVICE


def _on_host(tensor):
    return _place(tensor) in (HOST, PINNED)


def _put(tensor, place):
    if not _here.is_suspended:
        TensorBase.untyped_storage(tensor).place = place
    return tensor


def _frames():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame


def _caller():
    files = ((frame.f_code.co_filename, frame.f_lineno) for frame in _frames())
    file, line = next(((file, line) for file, line in files if file != __file__ and "/torch/" not in file), ("", 0))
    return f"{'/'.join(file.split('/')[-2:])}:{line}"


def _fault(what):
    _record.faults.append(f"{what} at {_caller()}")


def _wait(*_):
    _record.waits.append(_caller())


def _tensors_in(values):
    """List the tensors among an operator's arguments or results. torch's `tree_leaves` takes several times as long."""
    tensors = []
    for value in values:
        if isinstance(value, TensorBase):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += _tensors_in(value)
    return tensors


class _Dispatcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing here is compiled, and torch's guard against that slows every operator.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = _tensors_in((*args, *kwargs.values()))
        name = operator._opname
        if operator.namespace == "c10d":
            _check_collective(name, args, tensors)
            return operator(*args, **kwargs)
        places = [_place(each) for each in tensors]
        on_device = DEVICE in places
        on_host = [each for each, place in zip(tensors, places, strict=True) if place in (HOST, PINNED)]
        if on_device:
            _record.operators[name] += 1
            _check_operator(operator, name, args, kwargs, tensors, on_host)
        if kernel := pretend_kernels.KERNELS.get(operator):
            given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
            with _suspended():
                result = kernel(given | kwargs)
        else:
            result = operator(*args, **kwargs)
        # A lone number on the host may have met an unmarked tensor, which could be on either side.
        is_host = on_host and (len(on_host) == len(tensors) or any(each.ndim for each in on_host))
        if on_device or is_host:
            for output in _tensors_in([result]):
                if _place(output) is None:
                    _put(output, DEVICE if on_device else HOST)
        return result


def _check_operator(operator, name, args, kwargs, tensors, on_host):
    if name == "copy_":
        if on_host and not (len(args) > 2 and args[2] and _place(on_host[0]) == PINNED) and on_host[0].ndim:
            _wait()
        return
    if name in _INDEXERS and _on_device(tensors[0]):
        indices = [each for each in args[1] if each is not None]
        is_filling = name != "index" and not _on_device(args[2])  # torch turns that into masked_fill.
        if any(_on_host(each) or (each.dtype == torch.bool and not is_filling) for each in indices):
            _wait()
        on_host = [each for each in on_host if not any(each is index for index in indices)]
    if name in _MATMULS and tensors[-1].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        _fault(f"TF32 in {name}")
    if name in _READERS or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _wait()
    # CUDA takes a lone number from the host, as long as it need not write to it.
    if on_host and any(each.ndim or (operator._schema.is_mutable and each is tensors[0]) for each in on_host):
        _fault(f"mixed devices in {name}")


def _check_collective(name, args, tensors):
    group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
    if group.group_desc in ("host", "waiting", "background"):
        if any(map(_on_device, tensors)):
            _fault(f"a device tensor in gloo's {name}")
    elif "barrier" in name or any("_object" in frame.f_code.co_name for frame in _frames()):
        _wait()
    elif any(map(_on_host, tensors)):
        _fault(f"a host tensor in NCCL's {name}")
    elif not all(each.is_contiguous() for each in tensors):
        _fault(f"a tensor that is not contiguous in NCCL's {name}")


def _place_of(device):
    return DEVICE if isinstance(device, int) else {"cuda": DEVICE, "cpu": HOST}.get(torch.device(device).type)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    if args and isinstance(args[0], int):
        args = _CUDA, *args[1:]
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and _place_of(device) is None:
        return TensorBase.to(tensor, *args, copy=copy, **kwargs)
    moves = device is not None and (_place_of(device) == DEVICE) != _on_device(tensor)
    if moves and not (non_blocking and _place(tensor) == PINNED):
        _wait()
    result = TensorBase.to(tensor, dtype or tensor.dtype, copy=copy or moves, memory_format=memory_format)
    return _put(result, _place_of(device)) if moves else result


def _pin(tensor):
    if _on_device(tensor):
        _fault("pinning a device tensor")
    return tensor if _place(tensor) == PINNED else _put(tensor.clone(), PINNED)


def _type(tensor, *args, **kwargs):
    result = TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and _on_device(tensor) else result


def _read(method, object_to):
    def read(tensor, *args, **kwargs):
        if _on_device(tensor):
            object_to()
        with _suspended():
            return method(tensor, *args, **kwargs)

    return read


def _factory(create, default_place):
    @wraps(create)
    def marked(*args, **kwargs):
        place = default_place if kwargs.get("device") is None else _place_of(kwargs["device"])
        if place == DEVICE:
            kwargs["device"] = "cpu"
            if kwargs.get("generator") is not None and not getattr(kwargs["generator"], "is_cuda", False):
                _fault("a host generator for a device tensor")
            if create.__name__ in ("tensor", "as_tensor") and not (torch.is_tensor(args[0]) and _on_device(args[0])):
                _wait()
        if kwargs.pop("pin_memory", False):
            place = PINNED
        result = create(*args, **kwargs)
        return _put(result, place) if place and not any(result is each for each in args) else result

    return marked


def _scaled_dot_product_attention(query, key, value, mask, *args, **kwargs):
    if query.is_cuda:
        if torch.backends.cuda.cudnn_sdp_enabled():
            _fault("cuDNN's attention, which builds a plan for each shape,")
        if mask is not None and mask.shape[-1] > 1 and mask.stride(-1) != 1:
            _fault("a mask that the fused kernels refuse")
        if key.shape[1] != query.shape[1]:
            _fault("grouped queries in the quadratic kernel")
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)


def _in_the_dispatcher(run, thread):
    with _Dispatcher():
        run(thread)


def _over_gloo(init, backend, **arguments):
    init("gloo", **arguments | {"device_id": None})


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls, "cpu")
        generator.is_cuda = _place_of(device) == DEVICE
        return generator


def _replacements(capability):
    generator, run_thread = torch.default_generator, threading.Thread.run
    random_state = {
        "get_rng_state": lambda *args, **kwargs: generator.get_state(),
        "set_rng_state": lambda state, *args: generator.set_state(state),
    }
    yield (
        torch.Tensor,
        {
            "device": property(lambda tensor: _CUDA if _on_device(tensor) else TensorBase.device.__get__(tensor)),
            "is_cuda": property(_on_device),
            "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
            "to": _to,
            "cuda": lambda tensor, *args, **kwargs: _to(tensor, _CUDA),
            "cpu": lambda tensor: _to(tensor, "cpu"),
            "new_empty": _factory(TensorBase.new_empty, None),
            "pin_memory": _pin,
            "record_stream": lambda tensor, stream: None,
            "type": _type,
            "tolist": _read(TensorBase.tolist, _wait),
            "numpy": _read(TensorBase.numpy, partial(_fault, "numpy() of a device tensor")),
        },
    )
    yield torch, {name: _factory(getattr(torch, name), HOST) for name in _FACTORIES}
    yield torch, {name: _factory(getattr(torch, name), None) for name in _FACTORIES_THAT_FOLLOW}
    yield torch, {"Generator": _Generator}
    yield torch.cuda.random, random_state
    yield torch.accelerator, {"current_accelerator": lambda *args, **kwargs: None}  # Or Adam would ask the driver.
    yield (
        torch.cuda,
        {
            **random_state,
            **{
                name: lambda *_: None for name in ("_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats")
            },
            **{name: lambda *_: nullcontext() for name in ("device", "stream")},
            **{name: MagicMock() for name in ("Stream", "current_stream", "default_stream")},
            "is_available": lambda: True,
            "is_bf16_supported": lambda **_: capability >= (8, 0),
            "is_current_stream_capturing": lambda: False,
            "device_count": lambda: 8,
            "current_device": lambda: 0,
            "get_device_capability": lambda *_: capability,
            "get_device_name": lambda *_: "Pretend GPU",
            "get_device_properties": lambda *_: SimpleNamespace(total_memory=79 * 2**30),
            "max_memory_allocated": lambda *_: 2**30 * (1 + dist.get_rank()),
            "synchronize": _wait,
            "manual_seed": generator.manual_seed,
            "default_generators": [generator],
            "get_rng_state_all": list,
            "set_rng_state_all": lambda states: None,
        },
    )
    yield mcore.tensor_parallel.random, {"_lazy_call": lambda call: call()}
    # It would warn that the CPU's generator moves, which here is the GPU's too.
    yield logging.getLogger(mcore.tensor_parallel.random.__name__), {"disabled": True}
    yield dist, {"init_process_group": partial(_over_gloo, dist.init_process_group)}
    yield threading.Thread, {"run": lambda thread: _in_the_dispatcher(run_thread, thread)}
    yield plain_attention, {"scaled_dot_product_attention": _scaled_dot_product_attention}
    # Each rank has its own GPU, and calls it the first.
    yield MegatronStrategy, {"root_device": _CUDA}
    if HAS_TRITON:
        # The interpreter's time follows the number of programs. The kernels' own tests keep the size.
        yield import_module("isotron.nn.triton_kernels"), {"_BLOCK_ELEMENTS": 2**16}
