"""Gemma 2, which caps its attention scores."""

from isotron.convert.hf.architectures.shared import gemma, llama_like, rope
from isotron.convert.hf.tables import fixed_keys, renamed_keys

FAMILY = llama_like.family(
    "Gemma2",
    gemma.BLOCK,
    rope.WHOLE,
    fixed_keys(model_type="gemma2"),
    renamed_keys(attn_logit_softcapping="attn_logit_softcapping"),
)
