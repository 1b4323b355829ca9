"""Turns files of records into datasets of samples, through the token cache."""
