"""Clears the way for the user's own saves, once a rollback has rewound the state's step."""

import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import orbax.checkpoint as ocp
from etils import epath
from flax.errors import InvalidCheckpointError

from lastgood.flax import _compat
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.run import Run
from lastgood.storage import owned

T = TypeVar("T")

_FOLDER = "abandoned"

log = logging.getLogger("lastgood")


class AbandonedSteps:
    """Moves one saver's checkpoints of steps that the run will take again into a subfolder."""

    def __init__(self, run: Run, comm: Communicator) -> None:
        self._run = run
        self._comm = comm
        self._rollbacks = 0.0

    @property
    def has_skipped(self) -> bool:
        return bool(self._run.state.counts["skip"])

    def clear_from(self, manager: ocp.CheckpointManager, step: int) -> None:
        """At the first save after a rollback, moves aside the steps that would rank as newer."""
        if not self._is_first_since_rollback():
            return
        manager.wait_until_finished()
        paths = [_compat.step_path(manager, old) for old in manager.all_steps() if old >= step]
        if paths:
            self._once(lambda: [*map(_move_aside, paths)], _compat.is_collective(manager))
            manager.reload()

    def save_to_path(
        self,
        saver: Callable[..., Any],
        save: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Calls `save`, which runs `saver`. Repeated steps that are in the way move aside."""
        # Flax's saver would rank the abandoned steps as newer, and rotate the new one out.
        is_due = _compat.is_legacy_save(saver) and self._is_first_since_rollback()
        paths = self._in_the_way(saver, args, kwargs) if is_due else []
        if not is_due:
            try:
                return save(*args, **kwargs)
            except (ValueError, FileExistsError, InvalidCheckpointError):
                paths = self._in_the_way(saver, args, kwargs)
                if not paths:
                    raise
        moved = self._once(lambda: [*map(_move_aside, paths)]) if paths else []
        try:
            return save(*args, **kwargs)
        except BaseException:
            if moved:
                self._once(lambda: _move_back(moved, paths))
            raise

    def _is_first_since_rollback(self) -> bool:
        seen, self._rollbacks = self._rollbacks, self._run.state.counts["rollback"]
        return seen != self._rollbacks

    def _in_the_way(
        self, saver: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[epath.Path]:
        """A skip repeats one step. Only a rollback abandons later ones."""
        has_rolled_back = self._run.state.counts["rollback"]
        if not (has_rolled_back or self.has_skipped):
            return []
        if _compat.is_legacy_save(saver):
            step, stored = _compat.legacy_checkpoints(saver, args, kwargs)
            is_ours = has_rolled_back or max(stored.values(), default=step) == step
            return [path for path, number in stored.items() if is_ours and number >= step]
        named = (v for v in (*args, *kwargs.values()) if isinstance(v, str | os.PathLike))
        return [*filter(_compat.is_orbax_checkpoint, map(epath.Path, named))][:1]

    def _once(self, move: Callable[[], T], collective: bool = True) -> T:
        if not collective:
            return move()
        self._comm.all_gather(None)  # every process has seen the folder as it was
        return self._comm.on_rank_zero(move)


def _move_aside(path: epath.Path) -> epath.Path:
    target = owned.move_aside(path, path.parent / _FOLDER)
    log.warning("The run has gone back to before %s, which is now %s.", path, target)
    return target


def _move_back(moved: list[epath.Path], paths: list[epath.Path]) -> None:
    for aside, path in zip(moved, paths, strict=True):
        if not path.exists():
            owned.move(aside, path)
