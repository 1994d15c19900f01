"""Decides whether a step is bad: non-finite values, spikes and collapse. No I/O."""
