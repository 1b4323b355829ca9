"""The parts that several architectures have in common."""
