"""Copies of the training state, for undoing a step and for snapshots."""
