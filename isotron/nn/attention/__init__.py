"""Core attention, its masks, and its plain and fused forms."""
