"""Optimizers and learning-rate schedules. base.py says how to add an optimizer."""
