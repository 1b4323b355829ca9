"""Saves, loads and prunes training checkpoints."""
