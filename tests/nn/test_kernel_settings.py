"""What a job on GPUs tells torch, CUDA and Triton, and what it leaves as the host program had it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import isotron
from isotron.configs.job import parse_job
from isotron.nn.kernels import without_tf32
from isotron.nn.output_layer import vocabulary_runs
from isotron.parallel.environment import configure_cuda
from tests.support.pretend_gpu import pretend_gpu
from tests.support.pretend_runs import GPU, second_step
from tests.support.runs import only_on_cpu

MATMUL = torch.backends.cuda.matmul
WAYS_TO_TF32 = {
    "the older switch": lambda: setattr(MATMUL, "allow_tf32", True),
    "the newer switch": lambda: setattr(MATMUL, "fp32_precision", "tf32"),
    "all backends": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
}


def tf32_settings():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "at odds"

    older = read(lambda: MATMUL.allow_tf32), read(torch.get_float32_matmul_precision)
    return *older, MATMUL.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


@pytest.fixture(autouse=True)
def _with_torchs_defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = MATMUL.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("way", WAYS_TO_TF32)
def test_tf32_is_off_meanwhile_and_then_as_it_was(way):
    WAYS_TO_TF32[way]()
    before = tf32_settings()
    with without_tf32():
        assert tf32_settings() == (False, "highest", "ieee", "ieee")
    assert tf32_settings() == before


def test_the_variable_of_nvidias_containers_acts_as_the_older_switch_does():
    script = "import torch; m = torch.backends.cuda.matmul; print(m.fp32_precision); m.allow_tf32 = False; "
    script += "print(m.fp32_precision, m.allow_tf32)"
    environment = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["tf32", "ieee", "False"]


@only_on_cpu
@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_no_matmul_of_a_step_or_of_its_routers_is_tf32(precision):
    MATMUL.allow_tf32 = True
    job = ["model.num_layers=1", "model.num_moe_experts=4", "model.moe_aux_loss_coeff=0.1", "model.global_batch_size=2"]
    faults = second_step("gpt_sft", *job, f"trainer.precision={precision}").faults
    assert not faults
    assert MATMUL.allow_tf32


@only_on_cpu
def test_the_contrastive_loss_is_not_tf32():
    MATMUL.allow_tf32 = True
    assert not second_step("bert_embed", "model.num_layers=1", "model.global_batch_size=2").faults


@only_on_cpu
def test_a_planted_tf32_matmul_is_caught():
    MATMUL.allow_tf32 = True
    with pretend_gpu() as record:
        torch.ones(2, 2, device="cuda").mm(torch.ones(2, 2, device="cuda"))
    assert [fault.split(" at ")[0] for fault in record.faults] == ["TF32 in mm"]


def added_to(environment, *overrides):
    """Return the variables that a job sets, where it finds only those of `environment`."""
    job = parse_job(isotron.load_recipe("gpt_sft", [GPU, *overrides]))
    with patch.dict(os.environ, environment, clear=True), patch.object(tempfile, "tempdir", str(Path.cwd())):
        configure_cuda(job)
        return dict(os.environ.items() - environment.items())


def test_segments_are_expandable_unless_the_user_has_configured_the_allocator():
    assert added_to({}) == {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    assert added_to({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}) == {}
    assert added_to({"PYTORCH_ALLOC_CONF": "max_split_size_mb:512"}) == {}
    assert added_to({}, "trainer.accelerator=cpu") == {}


@pytest.mark.parametrize(
    ("environment", "is_local"),
    [
        ({"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}, True),
        ({"SLURM_JOB_ID": "7"}, True),
        ({"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}, False),
        ({"SLURM_JOB_ID": "7", "TRITON_CACHE_DIR": "mine"}, False),
        ({"SLURM_JOB_ID": "7", "TRITON_HOME": "mine"}, False),
    ],
)
def test_each_node_of_a_cluster_has_its_own_triton_cache(environment, is_local):
    expected = str(Path(f"isotron-triton-{os.getuid()}").absolute()) if is_local else None
    assert [added_to(environment).get("TRITON_CACHE_DIR") for _ in range(2)] == [expected] * 2


def test_a_triton_cache_that_others_can_write_to_is_not_used():
    usual = Path(added_to({"SLURM_JOB_ID": "7"})["TRITON_CACHE_DIR"])
    usual.chmod(0o777)
    other = Path(added_to({"SLURM_JOB_ID": "7"})["TRITON_CACHE_DIR"])
    assert (other != usual, other.stat().st_mode & 0o777) == (True, 0o700)


@pytest.mark.parametrize(
    ("vocab_size", "rows_per_rank", "rank", "widths"),
    [
        (30522, 30592, 0, [16384, 14136, 2]),
        (50257, 25216, 1, [16384, 8656, 1]),
        (32768, 32768, 0, [16384, 16384]),
        (5, 128, 0, [5]),
        (100, 128, 1, []),
    ],
)
def test_fewer_than_8_rows_of_the_vocabulary_miss_the_fast_matmul(vocab_size, rows_per_rank, rank, widths):
    runs = vocabulary_runs(vocab_size, rows_per_rank, rank, torch.device("cuda"))
    assert [run.stop - run.start for run in runs] == widths
