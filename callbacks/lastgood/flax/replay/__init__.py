"""Runs a failed step again, and traces its bad values to their source line."""
