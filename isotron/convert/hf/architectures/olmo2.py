"""OLMo 2, which normalizes each sublayer's output, and the queries and keys of all heads together."""

from isotron.convert.hf.architectures.shared import llama_like, rope
from isotron.convert.hf.tables import fixed_keys, joined

BLOCK = joined(llama_like.BLOCK, fixed_keys(sublayer_norms="output", qk_layernorm=True, qk_layernorm_across_heads=True))
FAMILY = llama_like.family("Olmo2", BLOCK, rope.WHOLE, fixed_keys(model_type="olmo2"))
