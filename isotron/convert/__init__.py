"""Models on disk: Isotron's own format, and Hugging Face's."""
