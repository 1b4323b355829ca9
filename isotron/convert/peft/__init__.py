"""Reads and writes LoRA adapters in the format of Hugging Face's peft, without importing that library."""
