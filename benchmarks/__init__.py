"""Benchmarks that compare Isotron with other trainers. See `python -m benchmarks --help`."""
