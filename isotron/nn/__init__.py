"""The parts that networks are built from, and their kernels."""
