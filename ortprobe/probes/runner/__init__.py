"""Runs each probe in a process of its own."""
