"""The settings that all layers are built from: the back end, the pipeline stage and megatron-core's config."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from isotron.configs.architecture import Stack
from isotron.configs.model import ModelConfig, Settings
from isotron.data.batching.grouping import round_up
from isotron.errors import IsotronError
from isotron.nn.dropout import Dropout
from isotron.nn.norms import LayerNormWithoutBias, Norm
from isotron.nn.token_rows import sum_tied_gradients
from isotron.parallel import mcore
from isotron.parallel.groups import Groups

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu-tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "squared-relu": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
    "tanh": torch.tanh,
}
_GATED_ACTIVATIONS = {"geglu": "gelu", "geglu-tanh": "gelu-tanh", "reglu": "relu", "swiglu": "silu"}


@dataclass(frozen=True)
class Backend:
    """A run's layers and kernels: Transformer Engine's, or megatron-core's and torch's."""

    transformer_engine: bool = False
    """True if the linear layers and norms are Transformer Engine's."""
    transformer_engine_attention: bool = False
    has_ring: bool = False
    """True if context parallelism uses Transformer Engine's ring attention."""
    fused_kernels: tuple[str, ...] = ()
    """The names of torch's and Triton's kernels that passed their check."""
    unfused_attention: str | None = None
    """The reason that attention on a GPU has no variable-length kernel, if it has none."""
    loops_over_padded_rows: bool = False
    """True if attention without such a kernel takes a call for each sample, even when samples are not packed."""

    @classmethod
    def choose(cls, settings: Settings, device_type: str, dtype: torch.dtype) -> "Backend":
        """Choose what is installed and requested. `check_kernels` then removes what does not work."""
        if device_type == "cpu":
            return cls()
        wanted = settings.transformer_engine
        if wanted and not mcore.has_transformer_engine():
            raise IsotronError(
                "model.transformer_engine is true, but it is not installed. Install isotron[gpu], or set it to null."
            )
        # Transformer Engine multiplies fp32 as TF32, which would miss the tolerance between layouts.
        is_suitable = mcore.has_transformer_engine() and dtype != torch.float32
        is_used = is_suitable if wanted is None else wanted
        # Its own packed kernel is for Hopper and data-centre Blackwell. Elsewhere it would pad, or refuse.
        has_kernel = is_used and (
            find_spec("flash_attn") is not None or torch.cuda.get_device_capability()[0] in (9, 10)
        )
        return cls(is_used, has_kernel)

    def notes(self, config: ModelConfig) -> Iterator[str]:
        """Yield the lines about kernels that a run prints at its start."""
        if self.fused_kernels:
            yield f"Fused kernels, each checked against the plain code: {', '.join(self.fused_kernels)}"
        if not self.unfused_attention:
            return
        message = f"Attention takes a call for each sample, because {self.unfused_attention}."
        if self.loops_over_padded_rows:
            yield message
        elif config.data.packed_sequence is not False:
            yield f"{message} With model.data.packed_sequence=false it takes one for a padded micro-batch."

    def __str__(self) -> str:
        if not self.transformer_engine:
            return "megatron-core's layers on torch's kernels"
        if not self.transformer_engine_attention:
            return "Transformer Engine's layers but torch's attention"
        return "Transformer Engine's layers"


def dropout_warnings(config: Settings, device_type: str) -> Iterator[str]:
    if config.exact_attention_dropout:
        return
    if device_type == "cpu" or not config.attention_dropout:
        yield "model.exact_attention_dropout=false has no effect without attention dropout on a GPU."
    else:
        yield (
            "Flash attention generates its own dropout masks wherever it runs, so the masks change with the split. "
            "model.exact_attention_dropout=true keeps them the same, and is fused too."
        )


@dataclass(frozen=True)
class Stage:
    """The layout, process groups and pipeline position of one chunk of a network."""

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

    def layer_indices(self, num_layers: int) -> range:
        return self.settings.layer_indices(num_layers, self.groups.pipeline.rank(), self.chunk)

    def padded(self, vocab_size: int) -> int:
        return round_up(vocab_size, self.settings.make_vocab_size_divisible_by * self.groups.tensor.size())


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
        "activation_func": ACTIVATIONS[_GATED_ACTIVATIONS.get(stack.activation, stack.activation)],
        "gated_linear_unit": stack.is_gated,
        "add_bias_linear": stack.bias,
        "hidden_dropout": settings.hidden_dropout,
        "attention_dropout": settings.attention_dropout,
        "params_dtype": stage.dtype,
        "pipeline_dtype": stage.dtype,
        "bf16": stage.dtype == torch.bfloat16,
        "fp16": stage.dtype == torch.float16,
        # A patch replaces megatron-core's fused SwiGLU with our kernel.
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
        # Each token's loss weight is final before the split, so the schedule and DDP must sum and never average.
        "calculate_per_token_loss": True,
        "finalize_model_grads_func": _finalize_gradients,
        # Weights are loaded or initialized by their global names, which makes them the same at every layout.
        "perform_initialization": False,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # The default refuses variable lengths.
        "batch_p2p_comm": False,  # With batching, two interleaved stages confuse activations with gradients.
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "full scope is deprecated")  # megatron-core 0.16 warns about its own default.
        return mcore.TransformerConfig(**options | overrides)


def _finalize_gradients(chunks: list[nn.Module], num_tokens: Tensor, **arguments: Any) -> None:
    """Reduce the gradients. megatron-core gets no token count, or it would sync the device and divide by the count."""
    mcore.finalize_model_grads(chunks, None, **arguments)
    sum_tied_gradients(chunks, arguments["pg_collection"].embd)


def hidden_dropout(config: Any) -> Dropout:
    return Dropout(config.hidden_dropout, splits_sequence=config.sequence_parallel)


def torch_norm_class(stack: Stack) -> Any:
    return LayerNormWithoutBias if stack.normalization == "layernorm" and not stack.has_norm_bias else Norm


def norm_class(stack: Stack, config: Any, stage: Stage) -> Any:
    """Choose the norm's class. It is never fused into a linear layer, so its weight has one name in every back end."""
    own = torch_norm_class(stack)
    uses_engine = stage.backend.transformer_engine and own is Norm and not config.layernorm_zero_centered_gamma
    return mcore.transformer_engine.TENorm if uses_engine else own


def linear_classes(stage: Stage) -> tuple[Any, Any]:
    """Return the classes of a column-parallel and of a row-parallel linear layer."""
    if stage.backend.transformer_engine:
        return mcore.transformer_engine.TEColumnParallelLinear, mcore.transformer_engine.TERowParallelLinear
    return mcore.tensor_parallel.ColumnParallelLinear, mcore.tensor_parallel.RowParallelLinear
