"""Each patch to megatron-core says so if its target is gone, and none outlasts its block."""

import inspect
import re
import sys
from importlib.metadata import version
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

from isotron import IsotronError
from isotron.nn.kernels import kernels_on
from isotron.parallel import mcore, patches
from tests.support.ranks import DISTRIBUTED
from tests.support.runs import only_on_cpu, take_steps

pytestmark = only_on_cpu
from_0_21 = pytest.mark.skipif(version("megatron-core") < "0.21", reason="Older versions keep nothing on a layer.")


def enter_kernels():
    with kernels_on(torch.device("cpu"), torch.float32):
        pass


def train():
    take_steps("gpt_sft", "model.num_layers=1", DISTRIBUTED)


def wrap_in_ddp():
    patches.HookedDataParallel()


TARGETS = {
    "utils:torch": enter_kernels,
    "optimizer:USING_PYTORCH_OPTIMIZER": enter_kernels,
    "optimizer.optimizer:multi_tensor_applier": enter_kernels,
    "optimizer.optimizer:multi_tensor_scale_impl": enter_kernels,
    "distributed.param_and_grad_buffer:_coalescing_manager": enter_kernels,
    "tensor_parallel.random:_set_cuda_rng_state": enter_kernels,
    "tensor_parallel.layers:F": enter_kernels,
    "tensor_parallel.layers:linear_with_frozen_weight": enter_kernels,
    "tensor_parallel.layers:linear_with_grad_accumulation_and_async_allreduce": enter_kernels,
    "transformer.mlp:bias_swiglu_impl": enter_kernels,
    "transformer.attention:apply_rotary_pos_emb": enter_kernels,
    "utils:get_tensor_model_parallel_group_if_none": lambda: patches.default_tensor_group(None),
    "parallel_state:_GLOBAL_MEMORY_BUFFER": patches.allocate_scratch_buffer,
    "parallel_state:_set_global_memory_buffer": patches.allocate_scratch_buffer,
    "pipeline_parallel.p2p_communication:P2PCommunicator._communicate_shapes": lambda: patches.Communicator(0, 0, []),
    "models.common.embeddings.relative_pos_embedding:RelativePositionEmbedding._relative_position_bucket": (
        lambda: patches.relative_position_buckets(torch.arange(3))
    ),
    "distributed:DistributedDataParallel._make_backward_post_hook": wrap_in_ddp,
    "distributed.param_and_grad_buffer:dist_all_gather_func": train,
    "optimizer:DistributedOptimizer._get_model_param_range_map": train,
}


@pytest.fixture(autouse=True)
def _without_earlier_checks():
    patches._require_in_source.cache_clear()


def names_the_target(name):
    installed = re.escape(version("megatron-core"))
    return pytest.raises(IsotronError, match=rf"patches \S+\.{name}, which megatron-core {installed} does not have")


@pytest.mark.parametrize("target", TARGETS)
def test_a_missing_attribute_is_named(monkeypatch, target):
    owner, name = re.fullmatch(r"(.*)[:.](\w+)", target).groups()
    monkeypatch.delattr(resolve_name(f"megatron.core.{owner}"), name)
    with names_the_target(name):
        TARGETS[target]()


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("fused_weight_gradient_mlp_cuda", enter_kernels),
        ("per_param_grad_ready_counts", wrap_in_ddp),
        pytest.param("attn_norm_manager", lambda: patches.forget_failed_pass(torch.nn.Identity()), marks=from_0_21),
    ],
)
def test_a_name_that_the_source_no_longer_has_is_named(monkeypatch, name, use):
    read = inspect.getsource
    monkeypatch.setattr(inspect, "getsource", lambda module: read(module).replace(name, f"{name}_v2"))
    with names_the_target(name):
        use()


def test_a_missing_module_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "megatron.core.transformer.mlp")
    with names_the_target("mlp"):
        enter_kernels()


def test_a_layer_without_its_switch_is_named():
    with names_the_target("gradient_accumulation_fusion"):
        patches.accumulating_in_place([torch.nn.Linear(1, 1)])


def test_an_optimizer_without_its_loss_scaler_is_named():
    with names_the_target("grad_scaler"):
        patches.take_over_optimizers([SimpleNamespace(config=SimpleNamespace(fp16=True))])


def test_the_patches_end_with_their_block():
    layers = vars(mcore.tensor_parallel.layers)
    before = dict(layers)
    with kernels_on(torch.device("cpu"), torch.float32):
        assert layers != before
    assert layers == before
