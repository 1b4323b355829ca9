# A null key takes the restored model's value, or else the default in its comment.
num_layers: null # 4
hidden_size: null # 64
ffn_hidden_size: null # 4 x hidden_size
num_attention_heads: null # 4
num_query_groups: null # num_attention_heads
kv_channels: null # hidden_size / num_attention_heads
normalization: null # layernorm; for T5 rmsnorm
layernorm_epsilon: null # 1e-5
activation: null # gelu
bias: null # true; for T5 false
