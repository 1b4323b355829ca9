"""transformers' BERT, which is post-LN, and its MegatronBert, which is pre-LN."""

from dataclasses import replace

from isotron.convert.hf.architectures.shared import bert_like
from isotron.convert.hf.tables import fixed_keys

_MODULES = bert_like.Modules(
    body="bert",
    word_head="cls.predictions",
    word_dense="cls.predictions.transform.dense",
    word_norm="cls.predictions.transform.LayerNorm",
    sentence_head="cls.seq_relationship",
    classifier_dense="bert.pooler.dense",
    classifier_output="classifier",
)
_PRE_LN_LAYERS = replace(bert_like.POST_LN_LAYERS, attention_norm="attention.ln", mlp_norm="ln")

FAMILY = bert_like.family("Bert", _MODULES, fixed_keys(transformer_block_type="post_ln"))
MEGATRON = bert_like.family(
    "MegatronBert", replace(_MODULES, layers=_PRE_LN_LAYERS), fixed_keys(transformer_block_type="pre_ln")
)
