"""Finds NaN and Inf in the leaves of a state, and takes their norms."""
