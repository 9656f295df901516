"""Loads the C tracer into this process, and reads the ledger that it keeps of any process."""
