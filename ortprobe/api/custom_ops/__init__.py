"""Custom operators, in Python or from a library."""
