"""The whole proof that Isotron works, and how fast, on a machine with no network, models or package index."""
