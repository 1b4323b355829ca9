"""transformers' BERT, which is post-LN, and its MegatronBert, which is pre-LN."""

from functools import partial

from isotron.convert.hf.architectures.shared import bert_like

_MODULES = bert_like.Modules(
    body="bert",
    word_head="cls.predictions",
    word_dense="cls.predictions.transform.dense",
    word_norm="cls.predictions.transform.LayerNorm",
    sentence_head="cls.seq_relationship",
    classifier_dense="bert.pooler.dense",
    classifier_output="classifier",
)

FAMILY = bert_like.family(
    _MODULES,
    partial(bert_like.architecture, modules=_MODULES, block_type="post_ln"),
    partial(bert_like.config, prefix="Bert"),
)
MEGATRON = bert_like.family(
    _MODULES,
    partial(bert_like.architecture, modules=_MODULES, block_type="pre_ln"),
    partial(bert_like.config, prefix="MegatronBert"),
)
