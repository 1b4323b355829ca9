"""Ranks, their process groups and their shards, and the interface to megatron-core."""
