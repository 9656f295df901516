"""Finds and opens an ONNX Runtime library, and makes its C API convenient to call."""
