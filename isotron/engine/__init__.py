"""Runs a global batch through a network, at any layout. `step.py` is the place to start."""
