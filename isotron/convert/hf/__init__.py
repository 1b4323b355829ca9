"""Hugging Face folders. Each family of models has one table, which both import and export use."""
