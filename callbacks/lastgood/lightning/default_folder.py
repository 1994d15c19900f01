"""The folder of a `LastGood` that is given none, where several fits share a root directory.

It is `lastgood` in the Trainer's `default_root_dir`, until that belongs to another version of the
logger or to another trial. Then it is a folder in there, named for that.

A logger that numbers its versions by itself takes a new one at each restart of the same run. Such a
fit goes on in the folder of the last version with its `hparams` and seed, unless that is in use or
has nothing left to train. With other ones, it is another trial of a sweep.
"""

import json
import logging
import os
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from lastgood.core import display, settings
from lastgood.core.errors import FolderInUse
from lastgood.core.settings import Settings
from lastgood.lightning import hparams
from lastgood.report import inventory, summary, text
from lastgood.storage import layout, runs
from lastgood.storage.folder import Folder
from lastgood.storage.schema import FORMAT, LoggerTag
from lastgood.torch import distributed

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

log = logging.getLogger("lastgood")


def open_fit(
    trainer: "Trainer", open_in: Callable[[Folder], None], resume: bool, changes_settings: bool
) -> None:
    """Chooses this fit's folder, has `open_in` lock it, and marks it as this fit's.

    Args:
        changes_settings: The user has said that the run goes on with other hyper-parameters.
    """
    comm = distributed.current()
    base = runs.locate(trainer.default_root_dir) / "lastgood"

    def choose() -> tuple[LoggerTag, list[Folder], str]:
        """Only rank 0 knows the logger's version."""
        tag = _tag_of(trainer)
        return tag, *_choose(base, tag, resume, changes_settings)

    tag, (folder, *spare), why = comm.on_rank_zero(choose)
    try:
        open_in(folder)
    except FolderInUse:
        if not spare:
            raise
        folder = spare[0]
        open_in(folder)
    if not comm.is_rank_zero:
        return
    if folder != base and runs.newest(folder) is None:
        log.warning(
            "%s belongs to another fit, so this one has a new run in %s.%s "
            "To resume some other run, give LastGood its `dirpath`.",
            base,
            folder,
            why,
        )
    with suppress(OSError):
        folder.write(layout.LOGGER_TAG, json.dumps(tag).encode())


def _choose(
    base: Folder, tag: LoggerTag, resume: bool, changes_settings: bool
) -> tuple[list[Folder], str]:
    """The folder and the one to take if that is in use, and why this is no restart of a fit."""
    own = base / re.sub(r"[^\w.=+-]", "_", f"{tag['name']}-{tag['version']}")
    inside = [base / name for name in base.subfolders()]
    tagged = {folder: found for folder in (base, *inside) if (found := _read_tag(folder))}
    for folder, other in tagged.items():
        if (other["name"], other["version"]) == (tag["name"], tag["version"]):
            return [folder], ""
    if base not in tagged:
        return [base, own], ""
    earlier = [(f, t) for f, t in tagged.items() if t["automatic"] and t["name"] == tag["name"]]
    if not (tag["automatic"] and earlier):
        return [own], ""
    earlier.sort(key=lambda pair: pair[1]["time"], reverse=True)
    for folder, other in earlier:
        if changes_settings or not _differences(other, tag):
            is_over = resume and other["limits"] == tag["limits"] and _has_ended(folder)
            return [own] if is_over else [folder, own], ""
    return [own], f" Its {_differences(earlier[0][1], tag)}."


def _tag_of(trainer: "Trainer") -> LoggerTag:
    """With no logger, a fit is known by its hyper-parameters and its seed alone."""
    logger = trainer.logger
    trial = _trial_of(trainer)
    if logger is None or logger.version is None:
        name, version = "trial", f"{zlib.crc32(json.dumps(trial, sort_keys=True).encode()):08x}"
        automatic = True
    else:
        name, version = str(logger.name), str(logger.version)
        automatic = _looks_automatic(logger)
    return {
        "format": FORMAT,
        "name": name,
        "version": version,
        "automatic": automatic,
        "limits": [trainer.max_epochs, trainer.max_steps],
        "time": time.time(),
        "trial": trial,
    }


def _trial_of(trainer: "Trainer") -> Settings:
    """A seed that nobody has set is drawn anew by each process, and has 64 bits."""
    found = hparams.flatten(hparams.live(trainer))
    found = {
        k: display.url_without_credentials(v) if type(v) is str else v for k, v in found.items()
    }
    return found | ({"seed": torch.initial_seed()} if torch.initial_seed() < 2**32 else {})


def _differences(earlier: LoggerTag, tag: LoggerTag) -> str:
    stored, given = earlier.get("trial", {}), tag["trial"]
    return text.changes(stored, given, settings.changed(stored, given))


def _looks_automatic(logger: Any) -> bool:
    """A logger does not record whether it was given its version, so the next number counts too."""
    version = logger.version
    if str(version) in (os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_ARRAY_JOB_ID")):
        return True
    if not getattr(logger, "log_dir", None):
        return True  # a service makes up an id for each start
    if not isinstance(version, int):
        return False
    names = runs.locate(os.path.dirname(logger.log_dir) or ".").entries()
    taken = {int(match[1]) for name in names if (match := re.fullmatch(r"version_(\d+)", name))}
    return version == max(taken - {version}, default=-1) + 1


def _read_tag(folder: Folder) -> LoggerTag | None:
    with suppress(OSError, TypeError, ValueError):
        tag: LoggerTag = json.loads(folder.read(layout.LOGGER_TAG))
        if LoggerTag.__required_keys__ <= set(tag):
            return tag
    return None


def _has_ended(folder: Folder) -> bool:
    run = runs.newest(folder)
    return run is not None and summary.read(run, inventory.take(run, "none")).state == "ended"
