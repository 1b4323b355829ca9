"""The package's shape, and what using it does to the program around it."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import isotron
from tests.support.processes import run_python
from tests.support.tasks import TASKS

# Each may import only from those before it.
LAYERS = [
    *("losses", "configs", "data", "convert", "parallel", "nn", "optim", "engine", "generation", "checkpoint"),
    *("tasks", "planning", "specs", "runs", "training", "models", "commands"),
]

# With no __main__ guard, as in a notebook.
HOST = """
import logging, os, random, signal, sys, warnings
import numpy as np
import torch
import torch.distributed as dist

def state():
    return {
        "environment": dict(os.environ),
        "rng": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "logging": (list(logging.root.handlers), logging.root.level, logging.root.manager.disable),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "torch": (torch.cuda.current_device, torch.Tensor.cuda, torch.Tensor.type, torch.zeros, torch.norm),
        "modes": (torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads(), dist.group.WORLD),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    }

def unchanged(what):
    assert not (changed := [key for key, value in state().items() if value != before[key]]), (what, changed)

if sys.argv[1] == "with a group":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
before = state()
import isotron, isotron.losses
unchanged("import isotron")

# What the libraries beneath do when they are first imported is theirs.
from isotron.models import MegatronBertModel, MegatronGPTModel, MegatronNevaModel, MegatronT5Model
from transformers import AutoModel, AutoTokenizer, CLIPImageProcessorPil, CLIPVisionModel, LlamaConfig
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules
before = state()

classes = MegatronGPTModel, MegatronBertModel, MegatronT5Model, MegatronNevaModel
gpt, bert, t5, neva = (each.restore_from(path) for each, path in zip(classes, sys.argv[2:]))
unchanged("restore_from")
first = gpt.generate(["Hi"], {"max_length": 4}, {"temperature": 0.7, "seed": 1})
bert.fill_mask(["a [MASK]"]), t5.generate(["Hi"], {"max_length": 2}), neva.generate([{"prompt": "Hi"}])
assert gpt.generate(["Hi"], {"max_length": 4}, {"temperature": 0.7, "seed": 1}) == first
gpt(torch.tensor([[1, 2, 3]])).sum().backward()
gpt.score([{"input": "a", "output": "b"}])
gpt.save_to("saved")
unchanged("use")
assert schedules.torch is torch and not parallel_state.is_initialized()
print("Silent so far.", file=sys.stderr)

cfg = isotron.load_recipe("gpt_sft", ["trainer.max_steps=1"])
trainer = isotron.build_trainer(cfg)
trainer.fit(MegatronGPTModel(cfg.model, trainer))
assert gpt.generate(["Hi"], {"max_length": 4}, {"temperature": 0.7, "seed": 1}) == first
assert state()["rng"] == before["rng"] and state()["signals"] == before["signals"]
dist.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize(
    ("host", "is_fresh"),
    [("alone", True), ("with a group", False), pytest.param("with a group", True, marks=pytest.mark.slow)],
)
def test_models_leave_their_host_as_it_was(tmp_path, host, is_fresh):
    """Only a fresh Python shows what the imports do."""
    sources = [TASKS[name](tmp_path / name).source for name in ("gpt", "bert", "t5", "neva")]
    Path("host.py").write_text(HOST)
    if is_fresh:
        result = subprocess.run([sys.executable, "host.py", host, *sources], capture_output=True, text=True)
    else:
        result = run_python("host.py", host, *sources)
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith("Silent so far.")


@pytest.fixture(scope="module")
def trees():
    root = Path(isotron.__file__).parent
    names = {path: ".".join(path.relative_to(root.parent).with_suffix("").parts) for path in root.rglob("*.py")}
    return {name.removesuffix(".__init__"): ast.parse(path.read_text()) for path, name in names.items()}


@pytest.fixture(scope="module")
def imports(trees):
    """Map each module to those of Isotron's that it imports, also inside functions and for type checking."""
    graph = {}
    for module, tree in trees.items():
        statements = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        named = [(node.module, f"{node.module}.{each.name}") for node in statements for each in node.names]
        graph[module] = {inner if inner in trees else outer for outer, inner in named} & trees.keys()
    return graph


def test_imports_run_one_way(imports):
    def height(module):
        folder = [*module.split("."), ""][1]
        return LAYERS.index(folder) if folder in LAYERS else -1

    assert {path.parent.name for path in Path(isotron.__file__).parent.glob("*/__init__.py")} == set(LAYERS)
    for module in imports.keys() - {"isotron", "isotron.__main__"}:
        assert not [each for each in imports[module] if height(each) > height(module)], module


def test_no_modules_import_each_other(imports):
    graph = {module: used - {"isotron"} for module, used in imports.items()}  # The package's own imports are lazy.
    assert len(list(TopologicalSorter(graph).static_order())) == len(imports)  # A cycle raises, and names its modules.


def test_the_objects_of_a_run_write_only_their_own_fields(trees):
    objects = {"run", "runtime", "strategy", "world", "model", "engine", "optimizer", "data", "task", "interruption"}
    writes = [
        f"{module}: {ast.unparse(node)}"
        for module, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value).rpartition(".")[2].lstrip("_") in objects
    ]
    assert writes == ["isotron.parallel.patches: part.optimizer.step"]  # That optimizer is megatron-core's.
