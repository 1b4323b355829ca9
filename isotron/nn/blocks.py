"""Puts sublayers together into layers, and layers into megatron-core's `TransformerBlock`."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from isotron.configs.architecture import Architecture, EncoderDecoderArchitecture, GPTArchitecture, LayerSettings, Stack
from isotron.configs.layout import Layout
from isotron.errors import IsotronError
from isotron.nn.attention_layers import CrossAttention, GPTAttention, SelfAttention
from isotron.nn.current import Current
from isotron.nn.dropout import Dropout
from isotron.nn.feed_forward import MLP, ExpertLayer
from isotron.nn.layers import Stage, norm_class
from isotron.nn.norms import Norm
from isotron.nn.sublayer import FP32, BlockCounts, Flops, Footprint, Lengths, Sizes, Sublayer, TokenMixer
from isotron.parallel import mcore

TOKEN_MIXERS: dict[str, type[TokenMixer]] = {"attention": GPTAttention}
"""The token mixers that a GPT's layers can have, by their names in `model.layer_types`."""


def _sublayers(stack: Stack, layer: LayerSettings, has_cross_attention: bool) -> list[type[Sublayer]]:
    """List the classes of a layer's token mixer, its cross-attention if it has one, and its MLP."""
    if layer.type not in TOKEN_MIXERS:
        raise IsotronError(f"model.layer_types has {layer.type!r}, but the known types are: {', '.join(TOKEN_MIXERS)}.")
    mixer = TOKEN_MIXERS[layer.type] if isinstance(stack, GPTArchitecture) else SelfAttention
    return [mixer, *[CrossAttention] * has_cross_attention, ExpertLayer if layer.has_experts else MLP]


def layout_problems(architecture: Architecture, layout: Layout) -> Iterator[str]:
    """Report the kinds of layer that cannot run at this layout."""
    if layout.context_parallel_size > 1 and isinstance(architecture, GPTArchitecture):
        for layer in dict.fromkeys(architecture.layers):
            if not all(kind.supports_context_parallelism for kind in _sublayers(architecture, layer, False)):
                yield f"Layers of type {layer.type} (model.layer_types) need model.context_parallel_size=1."


def block_spec(
    stack: Stack,
    config: Any,
    stage: Stage,
    *,
    causal: bool = True,
    cross_attention: bool = False,
    post_norm: bool = False,
) -> Any:
    """Describe this stage's layers of `stack` to megatron-core."""
    if isinstance(stack, Architecture) and (problem := next(layout_problems(stack, stage.settings), None)):
        raise IsotronError(problem)
    norm = norm_class(stack, config, stage)
    norm_places = getattr(stack, "sublayer_norms", "input")
    multiplier = getattr(stack, "residual_multiplier", 1)
    probs = {"hidden": config.hidden_dropout, "attention": config.attention_dropout, "none": 0.0}
    after_attention, after_mlp = (
        mcore.ModuleSpec(DropoutAdd, {"stack_config": config, "prob": probs[kind], "multiplier": multiplier})
        for kind in (
            getattr(stack, "attention_output_dropout", "hidden"),
            "none" if getattr(stack, "drops_inside_mlp", False) else "hidden",
        )
    )

    def layer_spec(layer: LayerSettings) -> Any:
        mixer, *cross, mlp = _sublayers(stack, layer, cross_attention)
        arguments = {"stack": stack, "layer": layer, "stage": stage}
        parts = mcore.TransformerLayerSubmodules(
            self_attention=mcore.ModuleSpec(mixer, arguments | {"is_causal": causal}),
            self_attn_bda=after_attention,
            mlp=mcore.submodule_spec(mlp, **arguments),
            mlp_bda=after_mlp,
        )
        if cross:
            parts.pre_cross_attn_layernorm = norm
            parts.cross_attention = mcore.ModuleSpec(cross[0], arguments)
            parts.cross_attn_bda = after_attention
        if post_norm:
            return mcore.ModuleSpec(PostNormLayer, submodules=parts)
        if norm_places != "output":
            parts.pre_mlp_layernorm = norm
        if norm_places != "output" and layer.has_input_norm:
            parts.input_layernorm = norm
        if norm_places == "input":
            return mcore.ModuleSpec(mcore.TransformerLayer, submodules=parts)
        return mcore.ModuleSpec(OutputNormLayer, {"norm": norm}, parts)

    layers = stack.layers
    if config.pipeline_model_parallel_size > 1:  # It is 1 for an encoder or a decoder, which is whole on its stage.
        layers = [layers[index] for index in stage.layer_indices(len(layers))]
    return mcore.TransformerBlockSubmodules(list(map(layer_spec, layers)), None if post_norm else norm)


class DropoutAdd(nn.Module):
    """Adds a sublayer's output to the residual. megatron-core calls the module to get the function `add`."""

    columns: Current[Tensor | None] | None = None
    """The positions at which the last layer's attention has run, if it skips any."""

    def __init__(self, stack_config: Any, prob: float, multiplier: float, **_: Any) -> None:
        super().__init__()
        self._multiplier = multiplier
        self.dropout = Dropout(prob, splits_sequence=stack_config.sequence_parallel)

    def forward(self, *_: Any) -> Callable[..., Tensor]:
        return self.add

    def add(self, output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, *_: Any) -> Tensor:
        output, bias = output_and_bias
        if self.columns and self.columns.value is not None:
            residual = residual.index_select(0, self.columns.value)
        return residual.add(self.dropout(output if bias is None else output + bias), alpha=self._multiplier)


class PostNormLayer(mcore.TransformerLayer):
    """A layer in the original transformer's order, which megatron-core lacks: add, then normalise."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.post_attention_layernorm: Any = Norm(config, config.hidden_size, config.layernorm_epsilon)
        self.post_mlp_layernorm: Any = Norm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor, **inputs: Any) -> tuple[Tensor, None]:
        positions = {name: inputs.get(name) for name in ("rotary_pos_emb", "attention_bias")}
        attended = self.self_attention(hidden_states, attention_mask, **positions)
        hidden = self.post_attention_layernorm(self.self_attn_bda.add(attended, hidden_states))
        return self.post_mlp_layernorm(self.mlp_bda.add(self.mlp(hidden), hidden)), None


class OutputNormLayer(mcore.TransformerLayer):
    """A layer that normalises each sublayer's output before adding it to the residual."""

    def __init__(self, config: Any, norm: Any, **arguments: Any) -> None:
        super().__init__(config, **arguments)
        build = partial(norm, config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon)
        self.attention_output_layernorm = build()
        self.mlp_output_layernorm = build()
        self.self_attention.register_forward_hook(partial(_normalised, self.attention_output_layernorm))
        self.mlp.register_forward_hook(partial(_normalised, self.mlp_output_layernorm))


def _normalised(norm: nn.Module, sublayer: nn.Module, inputs: Any, result: tuple[Tensor, Any]) -> tuple[Tensor, None]:
    output, bias = result
    return norm(output if bias is None else output + bias), None


def lengths_by_stack(architecture: Architecture, lengths: Lengths) -> list[tuple[Stack, Lengths]]:
    """Pair each stack with the sequences that it runs on. An encoder's are the keys of `lengths.cross_blocks`."""
    if isinstance(architecture, EncoderDecoderArchitecture):
        sources: BlockCounts = Counter()
        for (_, keys), count in lengths.cross_blocks.items():
            sources[keys, keys] += count
        encoded = Lengths(sources, is_packed=lengths.is_packed, is_causal=False)
        return [(architecture.encoder, encoded), (architecture.decoder, lengths)]
    assert isinstance(architecture, Stack)
    is_causal = isinstance(architecture, GPTArchitecture)
    return [(architecture, Lengths(lengths.blocks, is_packed=lengths.is_packed, is_causal=is_causal))]


def layer_footprint(sizes: Sizes) -> Footprint:
    """Add up the memory of a layer's sublayers, and of the norms and residuals around them."""
    stack = sizes.stack
    kinds = _sublayers(stack, sizes.layer, bool(sizes.lengths.cross_blocks))
    num_norms = len(kinds) * (2 if getattr(stack, "sublayer_norms", None) == "both" else 1)
    # RMSNorm's backward pass is not fused on the CPU, and makes four fp32 tensors.
    fp32_tensors = 4 if sizes.on_cpu and stack.normalization == "rmsnorm" else 1
    norms = Footprint(num_norms * sizes.norm_copies * sizes.hidden, fp32_tensors * sizes.hidden / sizes.itemsize * FP32)
    whole = Footprint.in_sequence([norms, *(kind.footprint(sizes) for kind in kinds)])
    return Footprint(whole.saved, whole.working + 2 * sizes.hidden)  # The gradients of the residual and of a branch.


def stack_flops(stack: Stack, lengths: Lengths) -> Flops:
    """Add up the forward FLOPs of all sublayers of a stack."""
    parts = [
        (kind.flops(stack, layer, lengths), count)
        for layer, count in Counter(stack.layers).items()
        for kind in _sublayers(stack, layer, bool(lengths.cross_blocks))
    ]
    return Flops(sum(each.matmul * count for each, count in parts), sum(each.mixing * count for each, count in parts))
