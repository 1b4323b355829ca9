"""The quality that each recipe reaches with its defaults, beside the usual peer with its own."""
