"""Saves a JAX loop where a resume neither loses nor repeats its own work between two steps.

A loop may update an average in the state, or count, after a step has returned. The guard sees the
outcome only when the next step is given that state, so there is where such a loop is saved.
"""

from collections.abc import Iterator
from typing import TypeVar

from lastgood.flax.extra import Extra
from lastgood.runtime.cursor import DataCursor
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.run import Run

T = TypeVar("T")

_AGREED_STEPS = 3  # the first, at which several processes agree on what their loop does


class LoopWork:
    """Defers saves to the next wrapped call, if the loop changes the state or has dicts in `extra`.

    A loop that does so ahead of its first step would do it twice in a resume, and is saved as each
    step ends.
    """

    def __init__(self, run: Run, cursor: DataCursor, extra: Extra, comm: Communicator) -> None:
        self._run = run
        self._cursor = cursor
        self._extra = extra
        self._comm = comm
        self.start()

    @property
    def is_unfinished(self) -> bool:
        """Whether the loop may yet change the state that the last step returned."""
        return self._changes_state and not self._at_next_step

    def start(self) -> None:
        """Call when the run starts or resumes."""
        self._steps = 0
        self._works_ahead = False
        self._changes_state = False
        self._at_next_step = False
        self._defers = False
        self._dicts_at_start = self._extra.dump()
        self._run.await_rest(False)

    def follow(self, batches: Iterator[T]) -> Iterator[T]:
        """What the loop counts after it has drawn a batch belongs to that batch's step."""
        for batch in batches:
            self._extra.hold_dicts()
            yield batch

    def before_step(self, state_changed: bool) -> None:
        """Call once the state that a wrapped step was given is the live one."""
        cursor = self._cursor
        deferred = self._defers
        if self._steps == 0:
            counted = not cursor.passes and self._extra.dump() != self._dicts_at_start
            self._works_ahead = any(self._comm.all_gather(state_changed or counted))
        elif not self._works_ahead and (self._comm.world_size == 1 or self._steps < _AGREED_STEPS):
            self._changes_state |= any(self._comm.all_gather(state_changed))
        self._defers = not self._works_ahead and (self._changes_state or self._extra.has_dicts)
        self._run.await_rest(self._defers)
        # A second step on one batch is no place to resume.
        has_drawn = cursor.used != (cursor.passes - 1, cursor.drawn)
        if self._defers and self._steps and has_drawn:
            self._at_next_step = True
            self._run.rest(changed=not deferred)
        self._steps += 1

    def after_step(self) -> None:
        self._at_next_step = False
        self._extra.release_dicts()

    def stop_deferring(self) -> None:
        """For a compiled loop, which has nothing between its steps."""
        self._defers = False
        self._changes_state = False
        self._run.await_rest(False)

    def end(self, error: BaseException | None) -> bool:
        """Call ahead of the last save. Says whether it must be made though its step is saved."""
        if error is None:
            self._extra.release_dicts()
        return self._defers and self._extra.has_dicts and error is None
