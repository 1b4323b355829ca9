"""transformers' models under NeMo's names and in NeMo's order of rows. None of Isotron's tables is used."""

from dataclasses import dataclass

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tests.support.reference import randomised

HEADS = 4
VOCAB_SIZE = 64
SIZES = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": HEADS}
_THEIR_SIZES = {"num_hidden_layers": 4, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": HEADS}
LLAMA = SIZES | {
    "normalization": "rmsnorm",
    "layernorm_epsilon": 1e-6,
    "activation": "fast-swiglu",
    "bias": False,
    "position_embedding_type": "rope",
    "share_embeddings_and_output_weights": False,
}


def tiny(model_type, model_class=transformers.AutoModelForCausalLM, std=0.15, **options):
    sizes = {"n_embd": 32, "n_layer": 4, "n_head": HEADS, "n_inner": 48, "n_positions": 32}
    sizes = sizes if model_type == "gpt2" else _THEIR_SIZES
    options = sizes | {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2} | options
    return randomised(model_class.from_config(transformers.AutoConfig.for_model(model_type, **options)), std).eval()


def tensors_of(module):
    tensors = {kind: each.detach() for kind, each in module.named_parameters(recurse=False)}
    return tensors | {"weight": tensors["weight"].T} if isinstance(module, Conv1D) else tensors


def under(prefix, state):
    return {f"{prefix}.{key}": tensor for key, tensor in state.items()}


@dataclass
class Rank:
    """Each method gives this rank's part of a module's tensors."""

    config: dict
    is_mcore: bool
    tensor: int = 0
    tensor_size: int = 1
    stage: int = 0
    num_stages: int = 1

    @property
    def is_last(self):
        return self.stage == self.num_stages - 1

    def own_layers(self, layers):
        count = len(layers) // self.num_stages
        return enumerate(layers[self.stage * count : (self.stage + 1) * count])

    def rows(self, tensors):
        return {kind: each.chunk(self.tensor_size)[self.tensor] for kind, each in tensors.items()}

    def columns(self, tensors):
        return tensors | {"weight": tensors["weight"].chunk(self.tensor_size, 1)[self.tensor]}

    def norm(self, module):
        tensors = tensors_of(module)
        return tensors | {"weight": tensors["weight"] - (self.config.get("normalization") == "layernorm1p") * 1.0}

    def fused(self, parts, groups):
        """`groups` is of this rank."""
        parts = [self.rows(each) for each in parts]
        return {
            kind: torch.cat([part[kind].chunk(groups)[group] for group in range(groups) for part in parts])
            for kind in parts[0]
        }

    def attention_inputs(self, *parts):
        groups = self.config.get("num_query_groups", HEADS) // self.tensor_size
        return self.fused(parts, 1 if self.config.get("megatron_legacy") else groups)

    def layer(self, norms, qkv, out, inputs, down):
        """`norms` maps NeMo's legacy names to modules. The others are tensors by kind."""
        legacy = ("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h")
        names = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2") if self.is_mcore else legacy
        state = under(f"self_attention.{names[0]}", self.attention_inputs(*qkv))
        state |= under(f"self_attention.{names[1]}", self.columns(out))
        if len(inputs) == 2 and not self.is_mcore and not self.config["activation"].startswith("fast-"):
            state |= under("mlp.dense_h_to_4h_2", self.rows(inputs[1]))
            inputs = inputs[:1]
        state |= under(f"mlp.{names[2]}", self.fused(inputs, 1))
        state |= under(f"mlp.{names[3]}", self.columns(down))
        prefixes = {name: f"{name}." for name in norms}
        if self.is_mcore and self.config.get("transformer_block_type") == "post_ln":
            prefixes = dict(zip(norms, ("post_att_layernorm.", "post_mlp_layernorm."), strict=True))
        elif self.is_mcore:
            fused = ("self_attention.linear_qkv.layer_norm_", "mlp.linear_fc1.layer_norm_")
            cross = ["pre_cross_attn_layernorm."] * (len(norms) - 2)
            prefixes = dict(zip(norms, (fused[0], *cross, fused[1]), strict=True))
        for name, module in norms.items():
            state |= {prefixes[name] + kind: tensor for kind, tensor in self.norm(module).items()}
        return state


def all_ranks(state_of, model, config, tensor_size=1, num_stages=1):
    is_mcore = any(key.startswith("mcore_") for key in config)
    return [
        [
            state_of(model, Rank(config, is_mcore, tensor, tensor_size, stage, num_stages))
            for tensor in range(tensor_size)
        ]
        for stage in range(num_stages)
    ]


def _two_norms(first, second):
    return {"input_layernorm": first, "post_attention_layernorm": second}


def _gpt2_layer(layer, rank):
    fused = tensors_of(layer.attn.c_attn)
    qkv = [{kind: tensor.chunk(3)[i] for kind, tensor in fused.items()} for i in range(3)]
    out, up, down = map(tensors_of, (layer.attn.c_proj, layer.mlp.c_fc, layer.mlp.c_proj))
    return rank.layer(_two_norms(layer.ln_1, layer.ln_2), qkv, out, [up], down)


def _llama_layer(layer, rank):
    *qkv, out = (tensors_of(getattr(layer.self_attn, f"{each}_proj")) for each in "qkvo")
    *inputs, down = (tensors_of(getattr(layer.mlp, f"{each}_proj")) for each in ("gate", "up", "down"))
    return rank.layer(_two_norms(layer.input_layernorm, layer.post_attention_layernorm), qkv, out, inputs, down)


def gpt_state(model, rank):
    is_gpt2 = model.config.model_type == "gpt2"
    body = model.transformer if is_gpt2 else getattr(model.model, "language_model", model.model)
    stack = "decoder" if rank.is_mcore else "encoder"
    embeddings = rank.rows(tensors_of(model.get_input_embeddings()))
    state = {}
    if rank.stage == 0:
        state |= under("embedding.word_embeddings", embeddings)
        state |= under("embedding.position_embeddings", tensors_of(body.wpe)) if is_gpt2 else {}
    for number, layer in rank.own_layers(body.h if is_gpt2 else body.layers):
        state |= under(f"{stack}.layers.{number}", (_gpt2_layer if is_gpt2 else _llama_layer)(layer, rank))
    if rank.is_last:
        state |= under(f"{stack}.final_layernorm", rank.norm(body.ln_f if is_gpt2 else body.norm))
        state |= {} if is_gpt2 else under("output_layer", rank.rows(tensors_of(model.lm_head)))
    state = under("model" if rank.is_mcore else "model.language_model", state)
    return state | (under("model.word_embeddings", embeddings) if is_gpt2 and rank.is_last and rank.stage else {})


def bert_state(model, rank):
    bert = model.bert
    is_post_norm = model.config.model_type == "bert"
    body = {}
    heads = {}
    if rank.stage == 0:
        body |= under("embedding.word_embeddings", rank.rows(tensors_of(bert.embeddings.word_embeddings)))
        body |= under("embedding.position_embeddings", tensors_of(bert.embeddings.position_embeddings))
        body |= under("embedding.tokentype_embeddings", tensors_of(bert.embeddings.token_type_embeddings))
        body |= under("encoder.initial_layernorm", rank.norm(bert.embeddings.LayerNorm)) if is_post_norm else {}
    for number, layer in rank.own_layers(bert.encoder.layer):
        attention = layer.attention
        norms = (attention.output.LayerNorm, layer.output.LayerNorm) if is_post_norm else (attention.ln, layer.ln)
        qkv = [tensors_of(getattr(attention.self, each)) for each in ("query", "key", "value")]
        out, up, down = (tensors_of(each.dense) for each in (attention.output, layer.intermediate, layer.output))
        body |= under(f"encoder.layers.{number}", rank.layer(_two_norms(*norms), qkv, out, [up], down))
    if rank.is_last:
        words = model.cls.predictions
        body |= under("encoder.final_layernorm", rank.norm(bert.encoder.ln)) if hasattr(bert.encoder, "ln") else {}
        body |= under("pooler.dense", tensors_of(bert.pooler.dense))
        heads |= under("lm_head.dense", tensors_of(words.transform.dense))
        heads |= under(f"lm_head.layer{'_' * rank.is_mcore}norm", tensors_of(words.transform.LayerNorm))
        heads |= under("output_layer" if rank.is_mcore else "lm_head", rank.rows({"bias": words.decoder.bias.detach()}))
        heads |= under("binary_head", tensors_of(model.cls.seq_relationship))
    return under("model" if rank.is_mcore else "model.language_model", body) | under("model", heads)


def _t5_layer(block, rank):
    first, *cross, last = block.layer
    *qkv, out = (tensors_of(getattr(first.SelfAttention, each)) for each in "qkvo")
    *inputs, down = (tensors_of(getattr(last.DenseReluDense, each)) for each in ("wi_0", "wi_1", "wo"))
    names = ("input_layernorm", "post_attention_layernorm", "post_inter_attention_layernorm")
    norms = dict(zip(names, (each.layer_norm for each in block.layer), strict=False))
    state = rank.layer(norms, qkv, out, inputs, down)
    if cross:
        query, *kv, out = (tensors_of(getattr(cross[0].EncDecAttention, each)) for each in "qkvo")
        parts = [rank.rows(query), rank.attention_inputs(*kv), rank.columns(out)]
        names = ("linear_q", "linear_kv", "linear_proj") if rank.is_mcore else ("query", "key_value", "dense")
        for name, tensors in zip(names, parts, strict=True):
            state |= under(f"{'cross' if rank.is_mcore else 'inter'}_attention.{name}", tensors)
    return state


def t5_state(model, rank):
    """Half of the stages have the encoder."""
    half = max(rank.num_stages // 2, 1)
    names = ["encoder", "decoder"] if rank.num_stages == 1 else [("encoder", "decoder")[rank.stage // half]]
    within = Rank(rank.config.get("encoder", rank.config), rank.is_mcore, rank.tensor, rank.tensor_size)
    within.stage, within.num_stages = rank.stage % half, half
    state = {}
    for name in names:
        stack = getattr(model, name)
        prefix = name if rank.is_mcore else f"enc_dec_model.{name}.model"
        if within.stage == 0:
            embedding = "embedding" if rank.is_mcore else f"{name}_embedding"
            state |= under(f"{embedding}.word_embeddings", rank.rows(tensors_of(model.shared)))
        if not rank.is_mcore:
            table = tensors_of(stack.block[0].layer[0].SelfAttention.relative_attention_bias)
            state |= under(f"{name}_relative_position_embedding.relative_position_embedding", table)
        for number, block in within.own_layers(stack.block):
            state |= under(f"{prefix}.layers.{number}", _t5_layer(block, within))
        if within.is_last:
            state |= under(f"{prefix}.final_layernorm", within.norm(stack.final_layer_norm))
    if rank.is_last:
        head = "lm_head.output_layer" if rank.is_mcore else "tokens_head"
        state |= under(head, rank.rows(tensors_of(model.lm_head)))
    return under("enc_dec_model", state)
