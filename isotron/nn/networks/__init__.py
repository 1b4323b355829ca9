"""GPT, BERT, T5 and NeVA, built from megatron-core's embeddings and transformer blocks.

A network is called with a micro-batch. It returns hidden states on an earlier pipeline stage, and `Scores` for each
term of the loss on the last one. Networks that generate also have `prefill` and `decode_step`.
"""
