"""Isotron's imports from megatron-core, so that a name that moves between versions changes only here."""

# ruff: noqa: F401
from functools import partial
from typing import Any

from isotron.process_state import quietly

with quietly():
    from megatron.core import parallel_state, tensor_parallel, utils
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
        param_and_grad_buffer,
    )
    from megatron.core.extensions import transformer_engine
    from megatron.core.models import gpt  # Otherwise a step would import its parts, with warnings and under patches.
    from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
    from megatron.core.models.common.embeddings.relative_pos_embedding import RelativePositionEmbedding
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.pipeline_parallel import get_forward_backward_func, p2p_communication
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.attention import (
        CrossAttention,
        CrossAttentionSubmodules,
        SelfAttention,
        SelfAttentionSubmodules,
    )
    from megatron.core.transformer.enums import AttnMaskType, ModelType
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
    from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
    from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules


def has_transformer_engine() -> bool:
    return transformer_engine.HAVE_TE


def submodule_spec(layer: Any, /, **arguments: Any) -> Any:
    """Describe an MLP or a layer of experts. Newer versions take a builder in place of a spec."""
    if hasattr(MLP, "as_mlp_submodule"):
        return partial(layer, **arguments)
    return ModuleSpec(layer, params=arguments)


def gradients_for_norm(optimizer: Any) -> list[Any]:
    """List this rank's gradients, without those that another rank counts."""
    is_newer = hasattr(optimizer, "get_grads_for_grad_norm")
    return optimizer.get_grads_for_grad_norm() if is_newer else optimizer.get_main_grads_for_grad_norm()


def splits_outputs(layer: object) -> bool:
    """Tell whether each tensor rank holds some of the layer's rows."""
    is_local = isinstance(layer, tensor_parallel.ColumnParallelLinear | tensor_parallel.VocabParallelEmbedding)
    return is_local or (has_transformer_engine() and isinstance(layer, transformer_engine.TEColumnParallelLinear))


def splits_inputs(layer: object) -> bool:
    is_local = isinstance(layer, tensor_parallel.RowParallelLinear)
    return is_local or (has_transformer_engine() and isinstance(layer, transformer_engine.TERowParallelLinear))


def is_linear(layer: object) -> bool:
    is_embedding = isinstance(layer, tensor_parallel.VocabParallelEmbedding)
    return splits_inputs(layer) or (splits_outputs(layer) and not is_embedding)
