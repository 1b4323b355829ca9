"""Where a run's settings and metrics go."""
