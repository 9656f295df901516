"""Writes `reproduce.c` from the pieces in parts/, compiles it and runs it."""
