"""Megatron's .bin/.idx corpora, and the pretraining samples that GPT, BERT and T5 build from them."""
