"""Checkpoints and the journal on disk. No framework."""
