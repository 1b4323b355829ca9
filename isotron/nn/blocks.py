"""A GPT's layers, each with its own window, RoPE and MLP."""

from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.architecture import GPTArchitecture, Layer
from isotron.nn.experts import ExpertLayer
from isotron.nn.layers import Stage, layer_parts, norm_class
from isotron.nn.norms import NormAcrossHeads
from isotron.nn.positions import Rotary
from isotron.parallel import mcore


def decoder_spec(architecture: GPTArchitecture, config: Any, stage: Stage) -> Any:
    layers = architecture.layers
    specs = [_layer_spec(architecture, layers[index], config, stage) for index in stage.layer_indices(len(layers))]
    return mcore.TransformerBlockSubmodules(specs, norm_class(config, stage))


def _layer_spec(architecture: GPTArchitecture, layer: Layer, config: Any, stage: Stage) -> Any:
    parts = layer_parts(
        config,
        stage,
        score_cap=architecture.attn_logit_softcapping,
        residual_multiplier=architecture.residual_multiplier,
    )
    parts.self_attention.module = DecoderAttention
    parts.self_attention.params |= {"architecture": architecture, "layer": layer}
    if layer.has_experts:
        parts.mlp = mcore.submodule_spec(ExpertLayer, architecture=architecture, stage=stage)
    norm = norm_class(config, stage)
    if architecture.sublayer_norms != "output":
        parts.input_layernorm = parts.pre_mlp_layernorm = norm
    if architecture.sublayer_norms == "input":
        return mcore.ModuleSpec(mcore.TransformerLayer, submodules=parts)
    return mcore.ModuleSpec(OutputNormLayer, {"norm": norm}, parts)


class DecoderAttention(mcore.SelfAttention):
    """It is given the tokens' positions as `rotary_pos_emb`, because the angles may differ between layers."""

    def __init__(self, config: Any, architecture: GPTArchitecture, layer: Layer, **arguments: Any) -> None:
        rotary = None if layer.rotary_base is None else Rotary(architecture, layer.rotary_base, layer.is_rope_scaled)
        # To lengthen queries and keys alike comes to scaling their products.
        gain = rotary.magnitude**2 if rotary else 1.0
        is_partial = architecture.turned_channels < architecture.kv_channels
        config = copy(config)
        config.window_size = (layer.window_size - 1, 0) if layer.window_size else None
        config.softmax_scale = (architecture.softmax_scale or config.kv_channels**-0.5) * (1 if is_partial else gain)
        super().__init__(config, **arguments)
        self._rotary = rotary
        self._turned_channels = architecture.turned_channels
        self._turned_gain = gain if is_partial else 1.0
        if architecture.qk_layernorm_across_heads:
            self.q_layernorm = NormAcrossHeads(config, config.num_attention_heads, self.pg_collection.tp)
            self.k_layernorm = NormAcrossHeads(config, config.num_query_groups, self.pg_collection.tp)

    def forward(self, *args: Any, rotary_pos_emb: Tensor, **kwargs: Any) -> Any:
        angles = self._rotary.shared_angles(rotary_pos_emb) if self._rotary else None
        return super().forward(*args, rotary_pos_emb=angles, **kwargs)

    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = super().get_query_key_value_tensors(*args, **kwargs)
        if self._turned_gain != 1:
            turned, rest = query.tensor_split([self._turned_channels], -1)
            query = torch.cat([turned * self._turned_gain, rest], -1)
        return query, key, value


class OutputNormLayer(mcore.TransformerLayer):
    """Normalises what attention and the MLP give, before that is added to the residual."""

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
