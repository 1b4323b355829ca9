"""Hydra recipes, and the typed schema that a composed config is checked against."""
