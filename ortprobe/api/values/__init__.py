"""Tensors and other values, given or generated."""
