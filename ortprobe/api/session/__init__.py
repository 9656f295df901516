"""Sessions, their options and their providers."""
