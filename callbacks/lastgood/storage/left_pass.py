"""Records where a loop has left a pass over its data, which a checkpoint made there cannot know."""

import json

from lastgood.storage import layout
from lastgood.storage.folder import Folder
from lastgood.storage.schema import FORMAT, LeftPass


def write(run: Folder, place: list[int] | None) -> None:
    """`place` has the attempts, the pass and its batches so far. None takes the record back."""
    record: LeftPass = {"format": FORMAT, "place": place}
    run.write(layout.LEFT_PASS, json.dumps(record).encode())


def read(run: Folder) -> list[int] | None:
    try:
        record: LeftPass = json.loads(run.read(layout.LEFT_PASS))
        return record["place"]
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None
