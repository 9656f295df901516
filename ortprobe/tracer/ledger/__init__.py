"""Reads a ledger, whether it is this process's or a file."""
