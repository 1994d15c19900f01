"""Clears the way for the user's own saves, once a rollback has rewound the state's step."""

import inspect
import logging
import os
from collections.abc import Callable
from typing import Any

import orbax.checkpoint as ocp
from etils import epath
from flax.errors import InvalidCheckpointError

from lastgood.flax import _compat
from lastgood.runtime.controller import Controller
from lastgood.runtime.distributed import Communicator

_FOLDER = "abandoned"

log = logging.getLogger("lastgood")


class AbandonedSteps:
    """Moves one saver's checkpoints of steps that the run will take again into a subfolder."""

    def __init__(self, controller: Controller, comm: Communicator) -> None:
        self._controller = controller
        self._comm = comm
        self._rollbacks = 0.0

    @property
    def has_skipped(self) -> bool:
        return bool(self._controller.counters().get("skips"))

    def clear_from(self, manager: ocp.CheckpointManager, step: int) -> None:
        """At the first save after a rollback, moves aside the steps that would rank as newer."""
        rollbacks = self._controller.counters().get("rollbacks", 0)
        if rollbacks == self._rollbacks:
            return
        self._rollbacks = rollbacks
        manager.wait_until_finished()
        paths = [_compat.step_path(manager, old) for old in manager.all_steps() if old >= step]
        if paths:
            self._once(lambda: [*map(_move_aside, paths)], _compat.is_collective(manager))
            manager.reload()

    def save_to_path(
        self, save: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Saves. If a step that the guard has repeated is in the way, it saves once more."""
        try:
            return save(*args, **kwargs)
        except (ValueError, FileExistsError, InvalidCheckpointError):
            counters = self._controller.counters()
            if not (counters.get("skips") or counters.get("rollbacks")):
                raise
            if _compat.is_legacy_save(save):
                given = inspect.signature(save).bind(*args, **kwargs).arguments
                return save(**given | {"overwrite": True})
            named = (v for v in (*args, *kwargs.values()) if isinstance(v, str | os.PathLike))
            path = next(filter(_compat.is_orbax_checkpoint, map(epath.Path, named)), None)
            if path is None:
                raise
        self._once(lambda: _move_aside(path))
        try:
            return save(*args, **kwargs)
        except BaseException:
            self._once(lambda: path.exists() or _aside(path).rename(path))
            raise

    def _once(self, move: Callable[[], object], collective: bool = True) -> None:
        if collective:
            self._comm.all_gather(None)  # every process has seen the folder as it was
            self._comm.on_rank_zero(lambda: bool(move()))
        else:
            move()


def _aside(path: epath.Path) -> epath.Path:
    return path.parent / _FOLDER / path.name


def _move_aside(path: epath.Path) -> None:
    target = _aside(path)
    target.parent.mkdir(exist_ok=True)
    target.rmtree(missing_ok=True)
    path.rename(target)
    log.warning("The run has gone back to before %s, which is now in %s.", path, target.parent)
