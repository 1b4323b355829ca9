"""Takes recorded launches through Triton's own launch path, up to the point at which it needs a GPU.

That is a process of its own, because the interpreter and the compiler cannot share one.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import FunctionType, SimpleNamespace


@dataclass(frozen=True)
class Compiled:
    """The binary that one launch would run."""

    kernel: str
    identity: str
    scalars: dict
    """Each value that is passed at run time, by name, with the type that Triton has bound it to."""
    shared_bytes: int
    tensor_memory_columns: int
    registers: int
    spilled_bytes: int
    """The size of one thread's stack."""
    uses_tf32: bool
    uses_atomics: bool


def compile_launches(requests):
    """Compile each launch. `requests` maps a name to (compute capability, launches, annotations to plant)."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "requests").write_bytes(pickle.dumps(requests))
        environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": folder}
        command = [sys.executable, "-c", f"import {__name__} as own; own.serve({folder!r})"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return pickle.loads(Path(folder, "results").read_bytes())


def serve(folder):
    import triton
    from triton.backends.compiler import GPUTarget

    results, usages = {}, {}
    for name, (capability, launches, annotations) in pickle.loads(Path(folder, "requests").read_bytes()).items():
        number = 10 * capability[0] + capability[1]
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda number=number: number,  # Triton keeps a binder and a cache for each device.
                get_current_stream=lambda device: 0,
                get_current_target=lambda number=number: GPUTarget("cuda", number, 32),
            )
        )
        results[name] = [_compiled(launch, annotations, usages) for launch in launches]
    Path(folder, "results").write_bytes(pickle.dumps(results))


def _compiled(launch, annotations, usages):
    kernel = getattr(import_module(launch.module), launch.kernel)
    if annotations:
        kernel = _annotated(kernel, annotations)
    binary = kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.kwargs)
    values = dict(zip(kernel.arg_names, launch.args, strict=False)) | launch.kwargs
    types = {name: kind for name, kind in binary.src.signature.items() if kind != "constexpr" and kind[0] != "*"}
    if binary.hash not in usages:
        ptx = binary.asm["ptx"]
        usages[binary.hash] = (
            *_registers_and_stack(binary),
            ".tf32" in ptx,
            bool(re.search(r"\b(atom|red)\.global", ptx)),
        )
    return Compiled(
        launch.kernel,
        binary.hash,
        {name: (values[name], kind) for name, kind in types.items()},
        binary.metadata.shared,
        binary.metadata.tmem_size or 0,
        *usages[binary.hash],
    )


def _annotated(kernel, annotations):
    function = FunctionType(kernel.fn.__code__, kernel.fn.__globals__)
    function.__annotations__ = kernel.fn.__annotations__ | annotations
    return type(kernel)(function, do_not_specialize=kernel.do_not_specialize)


def _registers_and_stack(binary):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
