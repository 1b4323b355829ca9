"""Mistral: Llama with a sliding window in every layer."""

from isotron.convert.hf.architectures.shared import llama_like, rope, windows

FAMILY = llama_like.family("Mistral", llama_like.BLOCK, rope.WHOLE, windows.IN_EVERY_LAYER)
