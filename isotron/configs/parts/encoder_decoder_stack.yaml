defaults:
  - stack@_here_
  - _self_

position_embedding_type: null # relative
relative_attention_num_buckets: null # 32
relative_attention_max_distance: null # 128
normalize_attention_scores: null # true
