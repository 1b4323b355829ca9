"""Loads weighted global batches from datasets, and splits them into each rank's micro-batches."""
