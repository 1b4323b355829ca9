"""The package's shape, and what using it does to the program around it."""

import ast
import subprocess
import sys
from pathlib import Path

import isotron

# Each may import only from those before it.
LAYERS = ["losses", "configs", "data", "convert", "engine", "models", "training", "commands"]

HOST = """
import logging, os, sys, warnings
import torch
from isotron.models import MegatronGPTModel
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules

def state():
    patched = torch.cuda.current_device, torch.Tensor.cuda, torch.Tensor.type, torch.zeros, schedules.torch
    return dict(os.environ), torch.get_rng_state().tolist(), list(logging.root.handlers), patched

before = state()
model = MegatronGPTModel.restore_from(sys.argv[1])
model(torch.tensor([[1, 2, 3]])).sum().backward()
model.save_to("saved")
assert state() == before
assert not torch.distributed.is_initialized() and not parallel_state.is_initialized()
"""


def test_a_model_leaves_its_host_as_it_was(llama):
    result = subprocess.run([sys.executable, "-c", HOST, llama], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_imports_run_one_way():
    root = Path(isotron.__file__).parent
    for height, layer in enumerate(LAYERS):
        for path in (root / layer).rglob("*.py"):
            imports = [
                node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            used = {module.split(".")[1] for module in imports if module.startswith("isotron.")}
            assert not used & set(LAYERS[height + 1 :]), path
