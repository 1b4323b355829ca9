"""bf16 and fp16 against transformers in the same precision, on the CPU or, under `make test-gpu`, on CUDA."""

import pytest
import torch

from isotron.parallel import mcore
from tests.support.ranks import CP2, PP2, SP, TP2
from tests.support.runs import ON_GPU, take_steps
from tests.support.tasks import TASKS

if_installed = pytest.mark.skipif(not mcore.has_transformer_engine(), reason="Transformer Engine is not installed.")
on_each_back_end = pytest.mark.parametrize(
    "transformer_engine", ["false", *[pytest.param("true", marks=if_installed)] * ON_GPU]
)
MODELS = ["gpt", "bert", "flan-t5", "neva"]  # Not T5, where rounding at the kink of a ReLU is a matter of luck.


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return {name: TASKS[name](tmp_path_factory.mktemp(name)) for name in MODELS}


@on_each_back_end
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("16", torch.float16)])
@pytest.mark.parametrize("name", MODELS)
def test_half_precision_rounds_the_gradient_as_in_transformers(tasks, name, precision, dtype, transformer_engine):
    task, settings = tasks[name], [f"trainer.precision={precision}", f"model.transformer_engine={transformer_engine}"]
    (step,) = take_steps(task.recipe, *task.overrides, *settings, "model.native_amp_init_scale=256")
    task.check_rounding(step, dtype)


@on_each_back_end
@pytest.mark.parametrize("layout", [[TP2, SP], [CP2], [PP2]], ids=["TP2 SP", "CP2", "PP2"])
def test_half_precision_on_two_ranks(tasks, on_ranks, layout, transformer_engine):
    task, settings = tasks["gpt"], ["trainer.precision=bf16", f"model.transformer_engine={transformer_engine}"]
    (step,), _ = on_ranks(2, take_steps, task.recipe, *task.overrides, *settings, *layout)
    task.check_rounding(step, torch.bfloat16)
