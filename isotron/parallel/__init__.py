"""Ranks: how they are found and grouped, and what each holds, draws and exchanges."""
