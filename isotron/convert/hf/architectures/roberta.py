"""RoBERTa: a BERT whose positions start after its padding token's id, and which has no sentence head."""

from typing import Any

from isotron.convert.hf.architectures.shared import bert_like
from isotron.convert.hf.tables import ConfigRule, Fields, fixed_keys, joined

MODULES = bert_like.Modules(
    body="roberta",
    word_head="lm_head",
    word_dense="lm_head.dense",
    word_norm="lm_head.layer_norm",
    sentence_head=None,
    classifier_dense="classifier.dense",
    classifier_output="classifier.out_proj",
    word_activation="gelu",
)


def _read(fields: Fields) -> dict[str, Any]:
    padding = fields["pad_token_id"]
    fields.require("pad_token_id", padding is not None, "a token's id, after which the positions start")
    return {"position_offset": (padding or 0) + 1, "model_type": fields["model_type"]}


KEYS = joined(
    fixed_keys(transformer_block_type="post_ln"),
    ConfigRule(_read, lambda ours: {"pad_token_id": max(ours.position_offset - 1, 0)}),
)
FAMILY = bert_like.family("Roberta", MODULES, KEYS)
