"""Plumbing that knows nothing of reports: errors, text and files."""
