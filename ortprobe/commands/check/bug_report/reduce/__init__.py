"""Makes a case small, and takes what is private out of it. Needs the `onnx` package."""
