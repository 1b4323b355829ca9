"""Llama, and the many models that have its shape."""

from isotron.convert.hf.architectures.shared import llama_like, rope

FAMILY = llama_like.family(
    "Llama", llama_like.BLOCK, llama_like.BIAS, rope.WHOLE, inert_fields=["pretraining_tp", "is_llama_config"]
)
