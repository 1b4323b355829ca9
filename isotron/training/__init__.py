"""Runs a model under Lightning. Start reading at `run.py`."""
