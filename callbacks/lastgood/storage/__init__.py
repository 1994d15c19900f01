"""Checkpoints, the journal and the history, on disk or in an object store. No framework."""
