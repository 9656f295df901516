"""Makes inputs for a model, checks the user's files, and writes small ONNX models. It calls no runtime."""
