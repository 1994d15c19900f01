"""Finds the saved batch of a failing step, for a user who wants to run that step again."""

import os
from typing import NamedTuple

from lastgood.core.errors import TrainingHalted
from lastgood.core.incident import Incident
from lastgood.storage import layout, runs

FailureSource = TrainingHalted | Incident | str | os.PathLike[str]


class SavedFailure(NamedTuple):
    """The content of a batch's file, and the checkpoint of its halt if that is known."""

    content: bytes
    checkpoint: str | None


def read(failure: FailureSource) -> SavedFailure:
    """`failure` is a halt, an incident, a batch's file, or a `dirpath` for its last such file."""
    checkpoint = None
    if isinstance(failure, TrainingHalted):
        checkpoint = failure.checkpoint
        path = failure.incident.batch
    elif isinstance(failure, Incident):
        path = failure.batch
    elif layout.FAILED_BATCH.fullmatch(os.path.basename(failure)):
        path = os.fspath(failure)
    else:
        saved = [incident for incident in runs.incidents(failure) if incident.batch]
        path = saved[-1].batch if saved else None
        checkpoint = runs.latest(failure) if saved and saved[-1].action == "halt" else None
    if path is None:
        raise ValueError(
            "No batch was saved for this failure. One is saved for a halt and for the first "
            "failure of each kind, if the step could be replayed."
        )
    folder, _, name = path.rpartition("/")
    return SavedFailure(runs.locate(folder or ".").read(name), checkpoint)
