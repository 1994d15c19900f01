"""Tells the saves of Hugging Face's Trainer that were cut short. It writes a folder in place."""

import json
import re
from collections.abc import Iterable

from lastgood.scan.location import Location, absolute

_FOLDER = re.compile(r"checkpoint-\d+")
_STAGED = re.compile(r"tmp-checkpoint-\w+")  # in the releases that rename it when it is whole
_WRITTEN_EARLY = "training_args.bin"
_WRITTEN_LAST = "trainer_state.json"


def half_written(checkpoints: Iterable[Location]) -> list[Location]:
    """Those among the folders that hold `checkpoints`, at any depth.

    A folder with only a model in it may be a whole one from `save_pretrained`. It is taken for the
    Trainer's if one beside it is.
    """
    folders = dict.fromkeys(filter(None, map(_step_folder, checkpoints)))
    output_dirs = {
        absolute(folder).parent
        for folder in folders
        if (folder / _WRITTEN_LAST).exists() or (folder / _WRITTEN_EARLY).exists()
    }
    return [
        folder
        for folder in folders
        if _STAGED.fullmatch(absolute(folder).name)
        or (absolute(folder).parent in output_dirs and not _has_whole_state(folder))
    ]


def _step_folder(path: Location) -> Location | None:
    # Sharded weights and optimizers lie a level further down.
    for folder in (path.parent, path.parent.parent):
        name = absolute(folder).name
        if _FOLDER.fullmatch(name) or _STAGED.fullmatch(name):
            return folder
    return None


def _has_whole_state(folder: Location) -> bool:
    try:
        return isinstance(json.loads((folder / _WRITTEN_LAST).read_bytes()), dict)
    except (OSError, RecursionError, ValueError):
        return False
