"""Inputs for a model: dimensions, generated values, .npz files, and small ONNX files."""
