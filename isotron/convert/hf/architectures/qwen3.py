"""Qwen3: Llama with a norm on each head's queries and keys."""

from isotron.convert.hf.architectures.shared import llama_like, rope, windows
from isotron.convert.hf.tables import fixed_keys

FAMILY = llama_like.family("Qwen3", llama_like.BLOCK, rope.WHOLE, windows.WITH_SWITCHES, fixed_keys(qk_layernorm=True))
