"""Tokenizers, prompt templates, and chats with their templates."""
