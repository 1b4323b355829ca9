"""Reads, checks and preprocesses the images in conversations."""
