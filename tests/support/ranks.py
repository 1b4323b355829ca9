"""Runs a batch of cases on new ranks, through Isotron's own launcher. `pools.py` has ranks that tests share."""

import os
import pickle
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

from isotron.commands.launch.ranks import run_on_ranks
from tests.support.processes import start_fork_server
from tests.support.runs import ON_GPU


class Results:
    def __init__(self, by_rank):
        self._by_rank = by_rank

    def __getitem__(self, name):
        """Return each rank's result for the case."""
        results = [each.get(name, _Failure("An earlier case failed.")) for each in self._by_rank]
        for result in results:
            if isinstance(result, _Failure):
                pytest.fail(str(result), pytrace=False)
        return results


class _Failure(str):
    pass


def run_cases(ranks, cases):
    """`cases` maps names to calls without arguments, such as partials of module-level functions."""
    if ON_GPU and ranks > torch.cuda.device_count():
        pytest.skip(f"It needs {ranks} GPUs.")
    start_fork_server()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases").write_bytes(pickle.dumps(cases))
        run_on_ranks(_on_each_rank, ranks, folder)
        return Results([pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)])


def _on_each_rank(folder):
    results = {}
    for name, call in pickle.loads(Path(folder, "cases").read_bytes()).items():
        try:
            results[name] = call()
        except Exception:
            results[name] = _Failure(traceback.format_exc())
            print(results[name])
            break  # The ranks may no longer be in step.
    Path(folder, os.environ["RANK"]).write_bytes(pickle.dumps(results))


TP2, PP2, CP2 = (
    f"model.{key}_size=2" for key in ("tensor_model_parallel", "pipeline_model_parallel", "context_parallel")
)
SP, INTERLEAVED = "model.sequence_parallel=true", "model.virtual_pipeline_model_parallel_size=2"
DISTRIBUTED, RECOMPUTE = "model.optim.name=distributed_fused_adam", "model.activations_checkpoint_granularity=full"
