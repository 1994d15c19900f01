"""Writes and reads checkpoints, as one file or as a folder of shards."""
