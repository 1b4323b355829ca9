"""Compares each fused kernel that a job will use with the plain code, on a tiny input, before anything relies on it."""
