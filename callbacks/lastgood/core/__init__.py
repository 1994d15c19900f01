"""Decisions and records. No framework, no I/O."""
