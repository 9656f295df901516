"""Finds, checks and opens a library."""
