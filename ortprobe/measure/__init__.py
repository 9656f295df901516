"""Measures a window, a probe or another process, and turns what the judge finds into a result."""
