"""Reads and writes models on disk: Isotron's own formats, and those of Hugging Face, peft and NeMo."""
