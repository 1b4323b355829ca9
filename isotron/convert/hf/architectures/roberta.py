"""RoBERTa: a BERT whose positions start after its padding token's id, and which has no sentence head."""

from functools import partial
from typing import Any

from isotron.configs.architecture import BertArchitecture
from isotron.convert.hf.architectures.shared import bert_like
from isotron.convert.hf.tables import Fields

_MODULES = bert_like.Modules(
    body="roberta",
    word_head="lm_head",
    word_dense="lm_head.dense",
    word_norm="lm_head.layer_norm",
    sentence_head=None,
    classifier_dense="classifier.dense",
    classifier_output="classifier.out_proj",
)


def _architecture(fields: Fields) -> dict[str, Any]:
    values = bert_like.architecture(fields, _MODULES, "post_ln")
    padding = fields["pad_token_id"]
    fields.require("pad_token_id", padding is not None, "a token's id, after which the positions start")
    if values["activation"] != "gelu" and "head" not in values:
        values["lm_head_activation"] = "gelu"
    return values | {"position_offset": (padding or 0) + 1, "model_type": fields["model_type"]}


def config(architecture: BertArchitecture, prefix: str) -> dict[str, Any]:
    return bert_like.config(architecture, prefix) | {"pad_token_id": max(architecture.position_offset - 1, 0)}


FAMILY = bert_like.family(_MODULES, _architecture, partial(config, prefix="Roberta"))
