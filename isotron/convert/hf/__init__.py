"""Hugging Face's formats: a table for each family of models, which serves import and export alike."""
