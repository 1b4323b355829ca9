"""Reads NeMo 1's .nemo archives, without NeMo and without running their pickles."""
