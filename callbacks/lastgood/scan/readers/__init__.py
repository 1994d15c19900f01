"""Reads checkpoints in small blocks, with no framework and without running their code."""
