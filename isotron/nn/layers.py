"""Says to megatron-core what a stack of transformer layers is made of, and how it is split."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from isotron.configs.architecture import Stack
from isotron.configs.model import Settings
from isotron.nn.attention.core import CoreAttention
from isotron.nn.backend import Backend
from isotron.nn.current import Current
from isotron.nn.dropout import Dropout
from isotron.nn.norms import Norm
from isotron.nn.token_rows import sum_tied_gradients
from isotron.parallel import mcore
from isotron.parallel.groups import Groups

_tanh_gelu = partial(functional.gelu, approximate="tanh")
_PLAIN_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu-tanh": _tanh_gelu,
    "relu": functional.relu,
    "squared-relu": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
}
_GATED_ACTIVATIONS = {"geglu": "gelu", "geglu-tanh": "gelu-tanh", "reglu": "relu", "swiglu": "silu"}


@dataclass(frozen=True)
class Stage:
    """The place of one chunk of a network: its layout, its groups and its turn in the pipeline."""

    settings: Settings
    groups: Groups
    dtype: torch.dtype
    backend: Backend
    chunk: int = 0

    @property
    def is_first(self) -> bool:
        return self.groups.pipeline.rank() == 0 and self.chunk == 0

    @property
    def is_last(self) -> bool:
        pipeline = self.groups.pipeline
        return pipeline.rank() == pipeline.size() - 1 and self.chunk == self.settings.chunks_per_rank - 1

    @property
    def virtual_index(self) -> int | None:
        return self.chunk if self.settings.chunks_per_rank > 1 else None

    def layer_indices(self, num_layers: int) -> range:
        return self.settings.layer_indices(num_layers, self.groups.pipeline.rank(), self.chunk)

    def padded(self, vocab_size: int) -> int:
        multiple = self.settings.make_vocab_size_divisible_by * self.groups.tensor.size()
        return -(-vocab_size // multiple) * multiple


def transformer_config(stack: Stack, stage: Stage, **overrides: Any) -> Any:
    settings = stage.settings
    recomputes_layers = settings.activations_checkpoint_granularity == "full"
    options = {
        "num_layers": stack.num_layers,
        "hidden_size": stack.hidden_size,
        "ffn_hidden_size": stack.ffn_hidden_size,
        "num_attention_heads": stack.num_attention_heads,
        "num_query_groups": stack.num_query_groups,
        "kv_channels": stack.kv_channels,
        "normalization": {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}[stack.normalization],
        "layernorm_epsilon": stack.layernorm_epsilon,
        "activation_func": _PLAIN_ACTIVATIONS[_GATED_ACTIVATIONS.get(stack.activation, stack.activation)],
        "gated_linear_unit": stack.is_gated,
        "add_bias_linear": stack.bias,
        "hidden_dropout": settings.hidden_dropout,
        "attention_dropout": settings.attention_dropout,
        "params_dtype": stage.dtype,
        "pipeline_dtype": stage.dtype,
        "bf16": stage.dtype == torch.bfloat16,
        "fp16": stage.dtype == torch.float16,
        # compat/adapter.py puts our kernel in place of the fused one.
        "bias_activation_fusion": stack.activation == "swiglu",
        "tensor_model_parallel_size": settings.tensor_model_parallel_size,
        "pipeline_model_parallel_size": settings.pipeline_model_parallel_size,
        "virtual_pipeline_model_parallel_size": settings.chunks_per_rank if settings.chunks_per_rank > 1 else None,
        "num_layers_in_first_pipeline_stage": settings.num_layers_in_first_pipeline_stage,
        "num_layers_in_last_pipeline_stage": settings.num_layers_in_last_pipeline_stage,
        "context_parallel_size": settings.context_parallel_size,
        "sequence_parallel": settings.sequence_parallel,
        # With `auto`, the engine sets these three for each step that needs them.
        "recompute_granularity": None if settings.chooses_recompute else settings.activations_checkpoint_granularity,
        "recompute_method": (settings.activations_checkpoint_method or "uniform") if recomputes_layers else None,
        "recompute_num_layers": (settings.activations_checkpoint_num_layers or 1) if recomputes_layers else None,
        # The weights are final before the split, so the schedule and DDP must add up and never average.
        "calculate_per_token_loss": True,
        "finalize_model_grads_func": _finalize_gradients,
        # Weights are loaded or drawn by their global names, which makes them the same at every layout.
        "perform_initialization": False,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # The default refuses variable lengths.
        "batch_p2p_comm": False,  # Batched, two interleaved stages mix up activations and gradients.
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "full scope is deprecated")  # megatron-core 0.16 warns about its own default.
        return mcore.TransformerConfig(**options | overrides)


def _finalize_gradients(chunks: list[nn.Module], num_tokens: Tensor, **arguments: Any) -> None:
    """Given a count, megatron-core would wait for the device to read it, or go over all gradients to divide by it."""
    mcore.finalize_model_grads(chunks, None, **arguments)
    sum_tied_gradients(chunks, arguments["pg_collection"].embd)


def hidden_dropout(config: Any) -> Dropout:
    return Dropout(config.hidden_dropout, splits_sequence=config.sequence_parallel)


class DropoutAdd(nn.Module):
    """Adds a sublayer's output to the residual. megatron-core calls it to get the function that does."""

    columns: Current[Tensor | None] | None = None
    """After the last layer's attention, the positions that it has run at."""

    def __init__(self, stack_config: Any, multiplier: float, **_: Any) -> None:
        super().__init__()
        self._multiplier = multiplier
        self.dropout = hidden_dropout(stack_config)

    def forward(self, *_: Any) -> Callable[..., Tensor]:
        return self.add

    def add(self, output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, *_: Any) -> Tensor:
        output, bias = output_and_bias
        if self.columns and self.columns.value is not None:
            residual = residual.index_select(0, self.columns.value)
        return residual.add(self.dropout(output if bias is None else output + bias), alpha=self._multiplier)


class PostNormLayer(mcore.TransformerLayer):
    """The original transformer's order, which megatron-core lacks: add, then normalise."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.post_attention_layernorm: Any = Norm(config, config.hidden_size, config.layernorm_epsilon)
        self.post_mlp_layernorm: Any = Norm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor, **_: Any) -> tuple[Tensor, None]:
        attended = self.self_attention(hidden_states, attention_mask)
        hidden = self.post_attention_layernorm(self.self_attn_bda.add(attended, hidden_states))
        return self.post_mlp_layernorm(self.mlp_bda.add(self.mlp(hidden), hidden)), None


def block_spec(
    config: Any, stage: Stage, *, causal: bool = True, cross_attention: bool = False, post_norm: bool = False
) -> Any:
    """For a stack whose layers are all alike."""
    parts = layer_parts(config, stage, causal=causal)
    norm = norm_class(config, stage)
    if not post_norm:
        parts.input_layernorm = parts.pre_mlp_layernorm = norm
    if cross_attention:
        column, row = _linear_classes(stage)
        core = partial(CoreAttention, exact_dropout=stage.settings.exact_attention_dropout)
        attention = mcore.CrossAttentionSubmodules(column, column, core, row)
        parts.cross_attention = mcore.ModuleSpec(mcore.CrossAttention, submodules=attention)
        parts.pre_cross_attn_layernorm = norm
        parts.cross_attn_bda = parts.mlp_bda
    layer = mcore.ModuleSpec(PostNormLayer if post_norm else mcore.TransformerLayer, submodules=parts)
    is_split = config.pipeline_model_parallel_size > 1  # An encoder or a decoder is whole on its stage.
    count = len(stage.layer_indices(config.num_layers)) if is_split else config.num_layers
    return mcore.TransformerBlockSubmodules([layer] * count, None if post_norm else norm)


def layer_parts(
    config: Any, stage: Stage, *, causal: bool = True, score_cap: float | None = None, residual_multiplier: float = 1
) -> Any:
    """Self-attention and an MLP, each added to the residual. The norms around them are left to the caller."""
    column, row = _linear_classes(stage)
    core = partial(
        CoreAttention,
        exact_dropout=stage.settings.exact_attention_dropout,
        score_cap=score_cap,
        with_transformer_engine=stage.backend.transformer_engine_attention,
        is_ring=stage.backend.has_ring,
    )
    head_norm = norm_class(config, stage) if config.qk_layernorm else None
    attention = mcore.SelfAttentionSubmodules(
        linear_qkv=column, core_attention=core, linear_proj=row, q_layernorm=head_norm, k_layernorm=head_norm
    )
    mask_type = mcore.AttnMaskType.causal if causal else mcore.AttnMaskType.padding
    dropout_add = mcore.ModuleSpec(DropoutAdd, {"stack_config": config, "multiplier": residual_multiplier})
    return mcore.TransformerLayerSubmodules(
        self_attention=mcore.ModuleSpec(mcore.SelfAttention, {"attn_mask_type": mask_type}, attention),
        self_attn_bda=dropout_add,
        mlp=mcore.submodule_spec(mcore.MLP, submodules=mlp_parts(stage), ffn_hidden_size=config.ffn_hidden_size),
        mlp_bda=dropout_add,
    )


def mlp_parts(stage: Stage) -> Any:
    column, row = _linear_classes(stage)
    return mcore.MLPSubmodules(linear_fc1=column, linear_fc2=row)


def norm_class(config: Any, stage: Stage) -> Any:
    """Norms are never fused into the linear layers, so that a weight has one name with every back end."""
    is_engines = stage.backend.transformer_engine and not config.layernorm_zero_centered_gamma
    return mcore.transformer_engine.TENorm if is_engines else Norm


def _linear_classes(stage: Stage) -> tuple[Any, Any]:
    if stage.backend.transformer_engine:
        return mcore.transformer_engine.TEColumnParallelLinear, mcore.transformer_engine.TERowParallelLinear
    return mcore.tensor_parallel.ColumnParallelLinear, mcore.tensor_parallel.RowParallelLinear
