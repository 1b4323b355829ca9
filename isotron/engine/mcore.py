"""The engine's imports from megatron-core. Names that move between its versions need changing only here."""

from isotron.quiet import quietly

with quietly():
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.dist_checkpointing.strategies import torch as torch_checkpoints
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
    from megatron.core.models.bert import bert_lm_head
    from megatron.core.models.bert.bert_model import BertModel
    from megatron.core.models.common.embeddings.relative_pos_embedding import RelativePositionEmbedding
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.T5 import T5Model
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
    from megatron.core.pipeline_parallel import get_forward_backward_func, p2p_communication
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.attention import (
        CrossAttention,
        CrossAttentionSubmodules,
        SelfAttention,
        SelfAttentionSubmodules,
    )
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
    from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

__all__ = [
    "MLP",
    "AttnMaskType",
    "BertModel",
    "CrossAttention",
    "CrossAttentionSubmodules",
    "DistributedDataParallel",
    "DistributedDataParallelConfig",
    "GPTModel",
    "MLPSubmodules",
    "ModuleSpec",
    "OptimizerConfig",
    "ProcessGroupCollection",
    "RelativePositionEmbedding",
    "SelfAttention",
    "SelfAttentionSubmodules",
    "T5Model",
    "TransformerBlockSubmodules",
    "TransformerConfig",
    "TransformerLayer",
    "TransformerLayerSubmodules",
    "bert_lm_head",
    "clip_grad_by_total_norm_fp32",
    "dist_checkpointing",
    "finalize_model_grads",
    "get_bias_dropout_add",
    "get_forward_backward_func",
    "get_megatron_optimizer",
    "p2p_communication",
    "parallel_state",
    "tensor_parallel",
    "torch_checkpoints",
]


def splits_outputs(layer: object) -> bool:
    """Whether each tensor rank holds some of the layer's rows."""
    return isinstance(layer, tensor_parallel.ColumnParallelLinear | tensor_parallel.VocabParallelEmbedding)


def splits_inputs(layer: object) -> bool:
    return isinstance(layer, tensor_parallel.RowParallelLinear)
