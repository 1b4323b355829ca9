"""Translates NeMo 1's keys."""
