"""What a JAX loop does between two steps, which a resume must neither lose nor repeat.

A loop may update an average in the state, or count, after a step has returned. The guard sees the
outcome only when the next step is given that state, so there is where such a loop is saved.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from signal import SIGINT, SIGTERM
from typing import Any, NamedTuple

import jax
import numpy as np

from lastgood.core import display
from lastgood.core.errors import CannotResume
from lastgood.flax.capture import local_parts
from lastgood.flax.check import StateLayout, suspects_in
from lastgood.flax.extra import Extra
from lastgood.flax.inventory import JaxInventory
from lastgood.flax.leaves import (
    Leaf,
    any_deleted,
    dtype_of,
    is_array,
    is_deleted,
    is_stream,
    pick,
    replaced,
)
from lastgood.recovery.escalation import EscalationState
from lastgood.runtime.cursor import DataCursor
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.run import Run

_AGREED_STEPS = 3  # the first, at which several processes agree on what their loop does
_WATCHED_CALLS = 10  # after the last one that took a new part
_MAX_COPIED = 2**20  # bytes of one array
_MAX_COPIES = 8  # for one part
_SHOWN = 3
_ADVICE = "Pass it to a wrapped step, or keep it in a dict in `extra`."
_REMEMBERED = 16  # displaced states
_TWO_STATES = (
    "This guard was given two separate states, but keeps only one, so its checkpoints and "
    "rollbacks would mix them up. Restore them in one call, as in "
    "`one, two = guard.restore(one, two)`. Each step may then take either."
)


class _Rest(NamedTuple):
    """The run where its loop had done all its work on one step, and none on the next."""

    step: int
    escalation: EscalationState
    layout: StateLayout
    leaves: list[Leaf]
    used: tuple[int, int] | None
    extra: dict[str, Any]


class LoopWork:
    """Defers saves to the next wrapped call, if the loop changes the state or has dicts in `extra`.

    If the run is interrupted before that call, it is saved as it was at the last one, if that state
    is still at hand. A loop that works ahead of its first step would do so twice in a resume, and
    is saved as each step ends.

    Attributes:
        works_ahead: The loop has worked ahead of its first step.
    """

    def __init__(
        self, run: Run, state: JaxInventory, cursor: DataCursor, extra: Extra, comm: Communicator
    ) -> None:
        self._run = run
        self._state = state
        self._cursor = cursor
        self._extra = extra
        self._comm = comm
        self.start()

    @property
    def is_unfinished(self) -> bool:
        """Whether the loop may yet change the state that the last step returned."""
        return self._changes_state and self._rested_at != self._run.state.step

    @property
    def awaits_verdict(self) -> bool:
        """Whether a save may follow this step, and would be inexact if the verdict came late."""
        run = self._run
        return (self._defers or self.works_ahead) and (
            run.saves.has_deferred
            or run.due.is_anything_due(steps_ahead=1)
            or any(map(run.signals.is_waiting, (SIGTERM, SIGINT)))
        )

    def start(self) -> None:
        """Call when the run starts or resumes."""
        self._steps = 0
        self.works_ahead = False
        self._rested_at: int | None = None
        self._dicts_at_start = self._extra.dump()
        self.stop_deferring()

    def stop_deferring(self) -> None:
        """For a compiled loop, which has nothing between its steps."""
        self._defers = False
        self._changes_state = False
        self._edited: set[str] = set()  # the names of the leaves that it has been seen to change
        self._rest: _Rest | None = None
        self._run.await_rest(False)

    def before_step(self, is_judged: bool) -> None:
        """Call once the state that a wrapped step was given is the live one.

        Args:
            is_judged: So is the step before. Until then there can be no save.
        """
        state, cursor, comm = self._state, self._cursor, self._comm
        self._rest = self._rested_at = None
        may_learn = bool(state.edited) if comm.world_size == 1 else self._steps < _AGREED_STEPS
        if self._steps == 0:
            counted = not cursor.passes and self._extra.dump() != self._dicts_at_start
            changed = bool(state.edited) and not _is_only_moved(state)
            self.works_ahead = any(comm.all_gather(changed or counted))
        elif may_learn and not self.works_ahead:
            self._changes_state |= any(comm.all_gather(bool(state.edited)))
            self._edited.update(pick(state.layout.names, [*state.edited]))
        if not self.works_ahead and (self._changes_state or self._extra.dicts):
            deferred, self._defers = self._defers, True
            self._run.await_rest(True)
            # A second step on one batch is no place to resume.
            if is_judged and self._steps and cursor.used != (cursor.passes - 1, cursor.drawn):
                self._rested_at = self._run.state.step
                self._run.rest(changed=not deferred)
        self._steps += 1

    def keep_rest(self, spared: list[int], has_room: bool) -> None:
        """Holds the live leaves for `_go_back`, if they outlast the step. It makes no copy itself.

        Args:
            spared: The positions that the step may donate. Only the edited ones have been copied.
        """
        state, run = self._state, self._run.state
        is_needed = self._changes_state and not self.is_unfinished and self._comm.world_size == 1
        self._rest = None
        if is_needed and has_room and state.edited.issuperset(spared):
            loop = self._cursor.used, self._extra.hold()
            self._rest = _Rest(run.step, run.escalation, state.layout, state.leaves, *loop)

    def end(self, is_interrupted: bool) -> None:
        """Call ahead of the last save. Makes the live state one from which a resume is exact."""
        if self.is_unfinished and self._comm.world_size == 1 and self._state.intact:
            if is_interrupted:
                self._go_back()
            elif self._state.objects:
                self._read_objects()
        self._rest = None

    def needs_last_save(self, finished: bool) -> bool:
        """Whether that must be made though its step is saved."""
        if finished:
            self._extra.release_dicts()
        return finished and self._defers and bool(self._extra.dicts or self._state.edited)

    def _go_back(self) -> None:
        """Leaves the last step to the resume, unless an incident or a save has come of it."""
        rest, state, run = self._rest, self._state, self._run.state
        if rest is None or run.last_incident or self._run.saves.is_current:
            return
        if rest.step + 1 == run.step and not any_deleted(rest.leaves):
            run.step = self._rested_at = rest.step
            run.healthy_steps -= 1
            run.escalation = rest.escalation
            state.layout, state.leaves = rest.layout, rest.leaves
            self._cursor.used = rest.used
            self._extra.go_back(rest.extra)

    def _read_objects(self) -> None:
        """NNX objects show the loop's last work. Leaves that it never changed stay as they are."""
        state = self._state
        leaves, structure = jax.tree.flatten(state.with_objects(state.tree()))
        edited = [i for i, name in enumerate(state.layout.names) if name in self._edited]
        if structure != state.layout.structure:
            return
        now = pick(leaves, edited)
        if not (any_deleted(now) or suspects_in(now)):
            state.edited = {i for i in edited if leaves[i] is not state.leaves[i]}
            state.leaves = replaced(state.leaves, edited, now)
            if state.positions_in_objects().issuperset(edited):
                self._rested_at = self._run.state.step


def _is_only_moved(state: JaxInventory) -> bool:
    """Whether the loop has put its whole state in another place since `restore`, as on a mesh."""
    held = state.held
    if len(held) != len(state.leaves) or any_deleted(held):
        return False
    arrays = (i for i, leaf in enumerate(held) if is_array(leaf))
    pairs = ((local_parts(held[i]), local_parts(state.leaves[i])) for i in state.edited)
    return state.edited.issuperset(arrays) and all(np.array_equal(*pair) for pair in pairs)


class UnseenParts:
    """Watches the leaves that `restore` was given, and that no wrapped step has taken.

    Checkpoints hold them as they were then. That is right for a frozen base or a network whose turn
    has not come, and wrong for an average that the loop updates. To tell them apart, the guard
    holds copies of a few small arrays of each part, and sees whether the loop lets go of them.

    Attributes:
        idle_steps: The count of wrapped functions that have not been called yet.
    """

    def __init__(self, state: JaxInventory, comm: Communicator, refuse: Callable[[], None]) -> None:
        self.idle_steps = 0
        self._state = state
        self._comm = comm
        self._refuse = refuse
        self._unseen: set[int] = set()
        self._lent: dict[int, tuple[weakref.ref[jax.Array], jax.Array]] = {}
        self._replaced: list[int] = []
        self._calls_left = 0

    def __bool__(self) -> bool:
        return bool(self._unseen)

    def start(self) -> None:
        """Call after `restore`. NNX objects change in place, and so are always seen."""
        state = self._state
        numbers = {i for i, leaf in enumerate(state.leaves) if dtype_of(leaf) is not None}
        self._unseen = numbers - state.positions_in_objects()
        self._lent = {}
        self._calls_left = _WATCHED_CALLS + 1  # until the first call

    def take_back(self) -> None:
        """Call ahead of placing a call's arguments, which are known by their very arrays."""
        self._replaced = []
        for i, (reference, copy) in self._lent.items():
            if (original := reference()) is None:
                self._replaced.append(i)
            else:
                self._exchange(i, copy, original)
        self._lent = {}

    def note_call(self, taken: Iterable[int]) -> None:
        """Call once they are placed, with the positions of their leaves."""
        before = len(self._unseen)
        self._unseen.difference_update(taken)
        self._require_kept(self._unseen.intersection(self._replaced))
        self._calls_left = _WATCHED_CALLS if len(self._unseen) < before else self._calls_left - 1
        if self._calls_left:
            self._lend()
        else:
            self.finish()

    def note_all_seen(self) -> None:
        self.take_back()
        self._unseen = set()

    def finish(self) -> None:
        """Ends the watch, and says what may still go wrong."""
        self.take_back()
        if self._unseen and not self.idle_steps and self._calls_left <= _WATCHED_CALLS:
            self._comm.warn(
                "No wrapped step has taken %s, so checkpoints hold that as `restore` gave it. "
                "That is right if it never changes. Otherwise: %s",
                self._named(self._unseen),
                _ADVICE,
            )
        self._unseen = set()

    def _lend(self) -> None:
        state = self._state
        smallest = sorted(
            filter(self._can_copy, self._unseen), key=lambda i: state.leaves[i].nbytes
        )
        lent: Counter[str] = Counter()
        for i in smallest:
            part = state.layout.names[i].partition(".")[0]
            lent[part] += 1
            if lent[part] > _MAX_COPIES:
                continue
            original, copy = weakref.ref(state.leaves[i]), state.leaves[i].copy()
            self._exchange(i, original(), copy)
            if original() is not None:
                self._lent[i] = original, copy
            elif is_stream(state.layout.names[i], copy):
                # Any other may have been moved to a device once, and never change again.
                self._require_kept({i})

    def _can_copy(self, position: int) -> bool:
        leaf = self._state.leaves[position]
        is_held = len(self._state.held) > position and self._state.held[position] is leaf
        is_array = isinstance(leaf, jax.Array) and not is_deleted(leaf)
        return is_held and is_array and leaf.nbytes <= _MAX_COPIED

    def _exchange(self, position: int, old: Leaf, new: Leaf) -> None:
        for leaves in (self._state.leaves, self._state.held):
            if position < len(leaves) and leaves[position] is old:
                leaves[position] = new

    def _require_kept(self, lost: set[int]) -> None:
        if lost:
            self._unseen = set()
            self._refuse()
            raise CannotResume(
                display.line(
                    f"This run could not be resumed: the loop has replaced "
                    f"{self._named(lost)}, which `restore` was given and no wrapped step "
                    f"takes. {_ADVICE}"
                )
            )

    def _named(self, positions: set[int]) -> str:
        names = [self._state.layout.names[i] for i in sorted(positions)]
        return ", ".join(names[:_SHOWN]) + (" and more" if names[_SHOWN:] else "")


class RivalStates:
    """Warns of a loop that trains two states in turn, of which a checkpoint has only the last."""

    def __init__(self, warn_once: Callable[[str], None]) -> None:
        self._displaced: deque[weakref.ref[Leaf]] = deque(maxlen=_REMEMBERED)
        self._restored: Callable[[], Leaf] = lambda: None
        self._warn_once = warn_once

    def note_step(self, marker: int | None, held: list[Leaf], given: list[Leaf]) -> None:
        """A state that another has displaced, and that then comes back, is its rival."""
        if marker is None or held[marker] is given[marker] or not is_array(held[marker]):
            return
        if any(displaced() is given[marker] for displaced in self._displaced):
            self._warn_once(_TWO_STATES)
        self._displaced.append(weakref.ref(held[marker]))

    def note_restore(
        self, marker: int | None, given: list[Leaf], unused: list[Leaf] | None
    ) -> None:
        """`unused` is from a restore with no step since. To restore it again does no harm."""
        leaf = None if marker is None else given[marker]
        if (
            unused
            and leaf is not None
            and all(leaf is not own for own in (self._restored(), *unused))
        ):
            self._warn_once(_TWO_STATES)
        self._restored = weakref.ref(leaf) if is_array(leaf) else lambda: None
