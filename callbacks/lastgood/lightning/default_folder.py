"""The folder of a `LastGood` that is given none, where several fits share a root directory.

It is `lastgood` in the Trainer's `default_root_dir`, until that belongs to another version of the
logger or to another trial. Then it is a folder in there, named for that.

A logger that numbers its versions takes a new one at every restart. Such a fit uses the folder of
the last version with its `hparams` and seed, unless that is in use or holds a finished run.
"""

import json
import logging
import os
import re
import time
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from lastgood.core import display, settings
from lastgood.core.settings import Settings
from lastgood.lightning import hparams
from lastgood.report import inventory, summary, text
from lastgood.storage import layout, runs
from lastgood.storage.folder import Folder
from lastgood.storage.schema import FORMAT, LoggerTag

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

log = logging.getLogger("lastgood")


class DefaultFolder:
    """Chooses for one fit. Only rank 0 knows the logger's version, so only it may `choose`.

    A logger that numbers its versions by itself takes a new one at each restart of the same run.
    Such a version goes on in the folder of the last one with its hyper-parameters and its seed,
    unless that has nothing left to train. With other ones, it is another trial of a sweep.

    Args:
        changes_settings: The user has said that the run goes on with other hyper-parameters.
    """

    def __init__(self, trainer: "Trainer", resume: bool, changes_settings: bool) -> None:
        self._base = runs.locate(trainer.default_root_dir) / "lastgood"
        self._resume = resume
        self._changes_settings = changes_settings
        self._trainer = trainer
        self._tag: LoggerTag  # of this fit, known after `choose`
        self._why = ""  # this is no restart of the last fit

    def choose(self) -> list[Folder]:
        """The folder, and then the one to take if another fit is using that."""
        base = self._base
        tag = _tag_of(self._trainer)
        self._tag = tag
        own = base / re.sub(r"[^\w.=+-]", "_", f"{tag['name']}-{tag['version']}")
        inside = [base / name for name, is_folder in base.entries().items() if is_folder]
        tagged = [(f, found) for f in (base, *inside) if (found := _read_tag(f))]
        for folder, other in tagged:
            if (other["name"], other["version"]) == (tag["name"], tag["version"]):
                return [folder]
        if base not in dict(tagged):
            return [base, own]
        earlier = [(f, t) for f, t in tagged if t["automatic"] and t["name"] == tag["name"]]
        if tag["automatic"] and earlier and not self._changes_settings:
            _, last = max(earlier, key=lambda pair: pair[1]["time"])
            earlier = [(f, t) for f, t in earlier if not _differences(t, tag)]
            self._why = "" if earlier else f" Its {_differences(last, tag)}."
        if tag["automatic"] and earlier:
            folder, other = max(earlier, key=lambda pair: pair[1]["time"])
            if not (self._resume and other["limits"] == tag["limits"] and _has_ended(folder)):
                return [folder, own]
        return [own]

    def claim(self, folder: Folder) -> None:
        """Call once the folder is locked."""
        if folder != self._base and runs.newest(folder) is None:
            log.warning(
                "%s belongs to another fit, so this one has a new run in %s.%s "
                "To resume some other run, give LastGood its `dirpath`.",
                self._base,
                folder,
                self._why,
            )
        with suppress(OSError):
            folder.write(layout.LOGGER_TAG, json.dumps(self._tag).encode())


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
