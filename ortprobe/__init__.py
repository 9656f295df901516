"""Find leaks around the ONNX Runtime C API."""
