"""Guarded JAX steps: a wrapped function, or a compiled loop."""
