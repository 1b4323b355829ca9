"""Lists the names and shapes of an architecture's weights, without the slow imports that building its network needs."""

from isotron.configs.architecture import (
    Architecture,
    BertArchitecture,
    EncoderDecoderArchitecture,
    GPTArchitecture,
    Stack,
)
from isotron.configs.vision import NevaArchitecture

Shapes = dict[str, tuple[int, ...]]


def weight_shapes(architecture: Architecture) -> Shapes:
    """List every weight, except those of a task's head, a vision tower, and token mixers other than attention."""
    width = next(iter(architecture.stacks().values())).hidden_size
    shapes = _module("embedding.word_embeddings", architecture.vocab_size, width)
    if architecture.predicts_tokens and not architecture.has_tied_output:
        shapes |= _module("output_layer", architecture.vocab_size, width)
    if getattr(architecture, "tokens_head_bias", False):
        shapes["output_layer.bias"] = (architecture.vocab_size,)
    positions = (architecture.max_position_embeddings, width)
    if isinstance(architecture, EncoderDecoderArchitecture):
        for name, stack in (("encoder", architecture.encoder), ("decoder", architecture.decoder)):
            buckets = (stack.relative_attention_num_buckets, stack.num_attention_heads)
            shapes[f"{name}_positions.weight"] = buckets if stack.has_relative_bias else positions
            shapes |= _stack(name, stack, has_cross_attention=name == "decoder")
    elif architecture.has_learned_positions:
        shapes["embedding.position_embeddings.weight"] = positions
    if isinstance(architecture, GPTArchitecture):
        shapes |= _stack("decoder", architecture)
    if isinstance(architecture, NevaArchitecture):
        shapes |= _module("projector.linear_fc1", width, architecture.vision.hidden_size, bias=True)
        if architecture.projector != "linear":
            shapes |= _module("projector.linear_fc2", width, width, bias=True)
    if isinstance(architecture, BertArchitecture):
        shapes |= _bert_embeddings(architecture) | _stack("encoder", architecture) | _bert_heads(architecture)
    return shapes


def _bert_embeddings(architecture: BertArchitecture) -> Shapes:
    shapes = _norm("embedding.layernorm", architecture) if architecture.has_embedding_norm else {}
    if architecture.num_tokentypes:
        shapes |= _module("embedding.tokentype_embeddings", architecture.num_tokentypes, architecture.hidden_size)
    if buckets := architecture.relative_attention_num_buckets:
        shapes |= _module("embedding.relative_bias", buckets, architecture.num_attention_heads)
    return shapes


def _bert_heads(architecture: BertArchitecture) -> Shapes:
    width = architecture.hidden_size
    shapes: Shapes = {}
    if architecture.add_lm_head and architecture.output_bias:
        shapes["output_layer.bias"] = (architecture.vocab_size,)
    if architecture.add_lm_head and not architecture.pooler_in_every_head:
        shapes |= _module("lm_head.dense", width, width, bias=True) | _norm("lm_head.layer_norm", architecture)
    if architecture.has_pooler:
        shapes |= _module("pooler.dense", width, width, bias=architecture.pooler_bias)
        shapes |= _norm("pooler.layer_norm", architecture) if architecture.pooler_in_every_head else {}
    if architecture.bert_binary_head:
        shapes |= _module("binary_head", 2, width, bias=True)
    return shapes


def _stack(name: str, stack: Stack, has_cross_attention: bool = False) -> Shapes:
    is_post_norm = getattr(stack, "transformer_block_type", None) == "post_ln"
    inputs, outputs = ["input", "pre_mlp"], ["attention_output", "mlp_output"]
    by_place = {"input": inputs, "output": outputs, "both": inputs + outputs}
    norms = ["post_attention", "post_mlp"] if is_post_norm else by_place[getattr(stack, "sublayer_norms", "input")]
    shapes: Shapes = {}
    for index, layer in enumerate(stack.layers):
        prefix = f"{name}.layers.{index}"
        for norm in norms:
            if norm != "input" or layer.has_input_norm:
                shapes |= _norm(f"{prefix}.{norm}_layernorm", stack)
        if layer.type == "attention":
            shapes |= _attention(f"{prefix}.self_attention", stack)
        if has_cross_attention:
            shapes |= _norm(f"{prefix}.pre_cross_attn_layernorm", stack)
            shapes |= _attention(f"{prefix}.cross_attention", stack, is_cross=True)
        if isinstance(stack, GPTArchitecture) and layer.has_experts:
            shapes |= _experts(f"{prefix}.mlp", stack)
        else:
            shapes |= _mlp(f"{prefix}.mlp", stack, stack.ffn_hidden_size, stack.has_mlp_bias)
    if not is_post_norm or getattr(stack, "post_ln_final_norm", False):
        shapes |= _norm(f"{name}.final_layernorm", stack)
    return shapes


def _attention(name: str, stack: Stack, is_cross: bool = False) -> Shapes:
    queries, keys = stack.num_attention_heads * stack.kv_channels, stack.num_query_groups * stack.kv_channels
    has_bias = stack.bias or getattr(stack, "qkv_bias", False)
    shapes = _module(f"{name}.linear_proj", stack.hidden_size, queries, bias=stack.bias)
    for part, rows in ({"q": queries, "kv": 2 * keys} if is_cross else {"qkv": queries + 2 * keys}).items():
        shapes |= _module(f"{name}.linear_{part}", rows, stack.hidden_size, bias=has_bias)
    if isinstance(stack, GPTArchitecture) and stack.qk_layernorm:
        for part, size in (("q", queries), ("k", keys)):
            channels = size if stack.qk_layernorm_across_heads else stack.kv_channels
            shapes |= _norm(f"{name}.{part}_layernorm", stack, channels)
    return shapes


def _experts(name: str, stack: GPTArchitecture) -> Shapes:
    assert stack.num_moe_experts
    assert stack.moe_ffn_hidden_size
    one_expert = _mlp(f"{name}.experts", stack, stack.moe_ffn_hidden_size)
    shapes: Shapes = {weight: (stack.num_moe_experts, *shape) for weight, shape in one_expert.items()}
    if stack.moe_shared_expert_intermediate_size:
        shapes |= _mlp(f"{name}.shared_experts", stack, stack.moe_shared_expert_intermediate_size)
    if stack.moe_shared_expert_gate:
        shapes[f"{name}.shared_experts.gate_weight"] = (1, stack.hidden_size)
    return shapes | _module(f"{name}.router", stack.num_moe_experts, stack.hidden_size)


def _mlp(name: str, stack: Stack, width: int, bias: bool = False) -> Shapes:
    first = _module(f"{name}.linear_fc1", 2 * width if stack.is_gated else width, stack.hidden_size, bias=bias)
    return first | _module(f"{name}.linear_fc2", stack.hidden_size, width, bias=bias)


def _norm(name: str, stack: Stack, size: int | None = None) -> Shapes:
    return _module(name, size or stack.hidden_size, bias=stack.has_norm_bias)


def _module(name: str, *shape: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})
