"""Estimates a job's memory and time before it has weights, and chooses its micro-batches and layout from them."""
