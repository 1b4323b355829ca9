"""Assembles a Lightning Trainer: the run folder, its loggers, and callbacks."""
