"""Renders conversations with chat templates, and finds the assistant's answers in the result."""
