"""Keeps a training run from being lost to NaN.

The guards are in `lastgood.lightning`, `lastgood.transformers`, `lastgood.torch` and
`lastgood.flax`. This module loads no framework.
"""

import logging

from lastgood.core import display
from lastgood.core.errors import FolderInUse, TrainingHalted
from lastgood.core.incident import BadTensor, Incident, Origin
from lastgood.core.policy import Policy
from lastgood.storage.runs import incidents, latest

__version__ = "0.2.0"

logging.getLogger("lastgood").addFilter(display.clean_record)

__all__ = [
    "BadTensor",
    "FolderInUse",
    "Incident",
    "Origin",
    "Policy",
    "TrainingHalted",
    "__version__",
    "incidents",
    "latest",
]
