"""Reads and writes small ONNX models without the onnx package."""
