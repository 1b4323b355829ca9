"""Prints a run's settings at its start and its results and warnings at its end, and writes report.html."""
