"""What a run tells its user: its settings at the start, its results and warnings at the end, and report.html."""
