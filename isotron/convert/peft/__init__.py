"""LoRA adapters in the format of Hugging Face's peft library, which itself is not needed."""
