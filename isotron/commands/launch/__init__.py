"""Starts a command's ranks, and a job on each."""
