"""Qwen2: Llama with a bias on queries, keys and values."""

from isotron.convert.hf.architectures.shared import llama_like, rope, windows
from isotron.convert.hf.tables import fixed_keys

FAMILY = llama_like.family("Qwen2", llama_like.BLOCK, rope.WHOLE, windows.WITH_SWITCHES, fixed_keys(qkv_bias=True))
