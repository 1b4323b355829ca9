"""Megatron's .bin/.idx corpora, and the samples that GPT, BERT and T5 make of them."""
