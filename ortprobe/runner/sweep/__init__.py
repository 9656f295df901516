"""Runs a sweep: ends hangs, finds the case behind each finding of a batch, and counts what was called."""
