"""`check --bug-report`: a small model, a C program and an issue for one finding. Start at `make.py`."""
