"""Finds NaN and Inf in tensors, and takes their norms."""
