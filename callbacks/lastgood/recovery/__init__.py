"""Decides what to do about a bad step, and which states to keep for a rollback."""
