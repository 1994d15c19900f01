"""Records how a run ended, where no checkpoint of its last step says so."""

import json

from lastgood.storage import checkpoint, layout
from lastgood.storage.folder import Folder
from lastgood.storage.schema import FORMAT, Ending


def write(run: Folder, step: int, reason: str) -> None:
    """`reason` is the one that a last save would have had."""
    number = checkpoint.last_number(run)
    ending: Ending = {"format": FORMAT, "step": step, "reason": reason, "checkpoint": number}
    run.write(layout.ENDING, json.dumps(ending).encode())


def reason(run: Folder, attempts: int) -> str | None:
    """What `write` was given, unless the run has gone on since."""
    try:
        ending: Ending = json.loads(run.read(layout.ENDING))
        if ending["step"] >= attempts and ending["checkpoint"] == checkpoint.last_number(run):
            return str(ending["reason"])
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        pass
    return None
