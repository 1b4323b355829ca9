"""Loggers for a run's settings and metrics."""
