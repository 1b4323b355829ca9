"""Tokenizers, prompt templates and chat templates."""
