"""MPNet: RoBERTa's positions and heads, without token types, and with one relative bias that all layers share."""

from dataclasses import replace
from typing import Any

from isotron.convert.hf.architectures import roberta
from isotron.convert.hf.architectures.shared import bert_like
from isotron.convert.hf.tables import ConfigRule, Fields, fixed_keys, joined

_BUCKETS = 32
"""The number of buckets that transformers computes, whatever the config says."""

_MODULES = replace(
    roberta.MODULES,
    body="mpnet",
    layers=replace(
        bert_like.POST_LN_LAYERS,
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        projection="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
)


def _read(fields: Fields) -> dict[str, Any]:
    name = "relative_attention_num_buckets"
    fields.require(name, fields[name] == _BUCKETS, str(_BUCKETS))
    return {name: _BUCKETS}


_KEYS = joined(
    ConfigRule(_read, lambda ours: {"relative_attention_num_buckets": _BUCKETS}),
    # Unlike RoBERTa's, its positions start after the token 1 even if the config pads with another.
    fixed_keys(model_type="mpnet", transformer_block_type="post_ln", position_offset=2),
    fixed_keys(num_tokentypes=0, pooler_dropout=True),
)
FAMILY = bert_like.family("MPNet", _MODULES, _KEYS, sizes=bert_like.SIZES)
