"""Helpers shared by the tests: compiling fixtures, fetching binaries, building models, running commands."""
