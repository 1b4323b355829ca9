"""Triton's interpreter, made to compute bf16 as a GPU does, to record its launches, and to skip the slowest."""

from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest
import torch

HAS_TRITON = find_spec("triton") is not None
with_triton = pytest.mark.skipif(not HAS_TRITON, reason="This build of torch has no Triton.")


@dataclass(frozen=True)
class Pointer:
    """All that Triton's argument binder reads of a tensor."""

    dtype: torch.dtype
    address: int

    def data_ptr(self):
        return self.address


@dataclass(frozen=True)
class Launch:
    module: str
    kernel: str
    grid: tuple
    args: tuple
    kwargs: dict


launches = []
stand_ins = {}
"""Plain code to run in place of the interpreter, by kernel name. It is given the launch's arguments by name."""


@contextmanager
def interpreter(run=lambda function, *args, **kwargs: function(*args, **kwargs)):
    """Record each launch in `launches`, and have `run` call the interpreter for it."""
    launches.clear()
    if not HAS_TRITON:
        yield
        return
    module = import_module("triton.runtime.interpreter")
    language = import_module("triton.language")
    builder = module.InterpreterBuilder
    execute, cast, dot = module.GridExecutor.__call__, builder.cast_impl, builder.create_dot
    call, patch_tensor = module.InterpretedFunction.__call__, module._patch_lang_tensor
    prepared = set()

    def launch(executor, *args, **kwargs):
        described = tuple(map(_described, args)), {name: _described(value) for name, value in kwargs.items()}
        launches.append(Launch(executor.fn.__module__, executor.fn.__name__, executor.grid, *described))
        if stand_in := stand_ins.get(executor.fn.__name__):
            given = dict(zip(executor.arg_names, args, strict=False)) | kwargs
            return run(lambda *_, **__: stand_in(given), *args, **kwargs)
        prepared.clear()
        prepared.add(executor.fn.__module__)
        return run(execute, executor, *args, **kwargs)

    def quick_call(function, *args, **kwargs):
        """Each call within a kernel would patch the whole language again. Once for each module is enough."""
        if function.fn.__module__ in prepared:
            return function.rewrite()(*args, **kwargs)
        prepared.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    def rounding_cast(self, source, to):
        """The interpreter would truncate to bf16, where a GPU rounds to nearest."""
        if (source.dtype.scalar, to.scalar) == (language.float32, language.bfloat16):
            return module.TensorHandle(_rounded(source.data), language.bfloat16)
        if (source.dtype.scalar, to.scalar) == (language.bfloat16, language.float32):
            return widened(source)
        return cast(self, source, to)

    def widened(handle):
        if handle.dtype.scalar != language.bfloat16:
            return handle
        return module.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), language.float32)

    def widening_dot(self, left, right, *rest):
        """The interpreter holds bf16 as integers, and would multiply those."""
        return dot(self, widened(left), widened(right), *rest)

    def with_index(tensor, scope):
        """Let a tensor be a loop bound. Triton 3.6 calls `int` on an array of one element, which NumPy refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with (
        patch.object(module.GridExecutor, "__call__", launch),
        patch.multiple(builder, cast_impl=rounding_cast, create_dot=widening_dot),
        patch.object(module, "_patch_lang_tensor", with_index),
        # It would compute checks for overflow with each integer operation, and then ignore them.
        patch.dict(vars(module.interpreter_builder.options), sanitize_overflow=False),
        patch.object(module.InterpretedFunction, "__call__", quick_call),
    ):
        yield


def _described(argument):
    return Pointer(argument.dtype, argument.data_ptr()) if isinstance(argument, torch.Tensor) else argument


def _rounded(floats):
    """Round fp32 to the bits of the nearest bf16, with ties to even."""
    bits = floats.view(np.uint32)
    nearest = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(floats), 0x7FC0, nearest).astype(np.uint16)
