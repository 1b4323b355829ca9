"""megatron-core's model classes, fed with our micro-batches.

Calling a network with a micro-batch gives hidden states on an earlier pipeline stage, and `Scores` for each
term of the loss on the last one. Those that generate have `prefill` and `decode_step`.
"""
