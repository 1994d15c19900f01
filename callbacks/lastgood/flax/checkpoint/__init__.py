"""Writes and reads a state as an Orbax checkpoint."""
