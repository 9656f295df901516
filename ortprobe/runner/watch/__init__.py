"""Runs a program with the tracer preloaded."""
