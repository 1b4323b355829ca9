"""The engine's imports from megatron-core. Names that move between its versions need changing only here."""

from isotron.quiet import quietly

with quietly():
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel, utils
    from megatron.core.dist_checkpointing.strategies import torch as torch_checkpoints
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.extensions import transformer_engine
    from megatron.core.fusions import fused_layer_norm
    from megatron.core.models.bert import bert_model
    from megatron.core.models.bert.bert_lm_head import BertLMHead
    from megatron.core.models.bert.bert_model import BertModel
    from megatron.core.models.common.embeddings.relative_pos_embedding import RelativePositionEmbedding
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.T5 import T5Model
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
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
    from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

__all__ = [
    "MLP",
    "AttnMaskType",
    "BertLMHead",
    "BertModel",
    "CrossAttention",
    "CrossAttentionSubmodules",
    "DistributedDataParallel",
    "DistributedDataParallelConfig",
    "GPTModel",
    "MLPSubmodules",
    "ModuleSpec",
    "OptimizerConfig",
    "PackedSeqParams",
    "ProcessGroupCollection",
    "RelativePositionEmbedding",
    "SelfAttention",
    "SelfAttentionSubmodules",
    "T5Model",
    "TransformerBlockSubmodules",
    "TransformerConfig",
    "TransformerLayer",
    "TransformerLayerSubmodules",
    "bert_model",
    "dist_checkpointing",
    "finalize_model_grads",
    "fused_layer_norm",
    "get_forward_backward_func",
    "get_megatron_optimizer",
    "p2p_communication",
    "parallel_state",
    "tensor_parallel",
    "torch_checkpoints",
    "transformer_engine",
    "utils",
]


def has_transformer_engine() -> bool:
    return transformer_engine.HAVE_TE


def has_apex() -> bool:
    """With its compiled extensions, which megatron-core has looked for."""
    return fused_layer_norm.HAVE_FUSED_LAYER_NORM and tensor_parallel.layers._grad_accum_fusion_available


def splits_outputs(layer: object) -> bool:
    """Whether each tensor rank holds some of the layer's rows."""
    kinds = (tensor_parallel.ColumnParallelLinear, tensor_parallel.VocabParallelEmbedding)
    return isinstance(layer, kinds) or (
        has_transformer_engine() and isinstance(layer, transformer_engine.TEColumnParallelLinear)
    )


def splits_inputs(layer: object) -> bool:
    is_local = isinstance(layer, tensor_parallel.RowParallelLinear)
    return is_local or (has_transformer_engine() and isinstance(layer, transformer_engine.TERowParallelLinear))
