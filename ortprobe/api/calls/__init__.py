"""`ort.api`: the C API called in Python's manner."""
