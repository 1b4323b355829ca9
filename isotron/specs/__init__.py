"""A model before it has weights: its config, task, architecture and tokenizer."""
