"""Conversations, the templates that render them, and what the assistant produced in the result."""
