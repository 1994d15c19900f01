"""Keeps a training run from being lost to NaN.

The guards are in `lastgood.lightning`, `lastgood.torch` and `lastgood.flax`. This module loads no
framework.
"""

from lastgood.core.errors import TrainingHalted
from lastgood.core.incident import Incident
from lastgood.core.policy import Policy
from lastgood.storage.runs import incidents, latest

__all__ = ["Incident", "Policy", "TrainingHalted", "incidents", "latest"]
