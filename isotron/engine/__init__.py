"""Runs a global batch through a network, at any layout. Start reading at `step.py`."""
