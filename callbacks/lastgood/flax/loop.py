"""What a JAX loop does between two steps, which a resume must neither lose nor repeat.

A loop may update an average in the state, or count, after a step has returned. The guard sees the
outcome only when the next step is given that state, so there is where such a loop is saved.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable

import jax

from lastgood.core import display
from lastgood.core.errors import CannotResume
from lastgood.flax import pytree
from lastgood.flax.extra import Extra
from lastgood.flax.inventory import JaxInventory
from lastgood.flax.leaves import Leaf, dtype_of, is_array, is_deleted, is_stream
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
        self._at_next_step = False
        self._dicts_at_start = self._extra.dump()
        self.stop_deferring()

    def stop_deferring(self) -> None:
        """For a compiled loop, which has nothing between its steps."""
        self._defers = False
        self._changes_state = False
        self._run.await_rest(False)

    def before_step(self, state_changed: bool) -> None:
        """Call once the state that a wrapped step was given is the live one."""
        cursor = self._cursor
        comm = self._comm
        may_learn = state_changed if comm.world_size == 1 else self._steps < _AGREED_STEPS
        if self._steps == 0:
            counted = not cursor.passes and self._extra.dump() != self._dicts_at_start
            self._works_ahead = any(comm.all_gather(state_changed or counted))
        elif may_learn and not self._works_ahead:
            self._changes_state |= any(comm.all_gather(state_changed))
        if not self._works_ahead and (self._changes_state or self._extra.dicts):
            deferred, self._defers = self._defers, True
            self._run.await_rest(True)
            # A second step on one batch is no place to resume.
            if self._steps and cursor.used != (cursor.passes - 1, cursor.drawn):
                self._at_next_step = True
                self._run.rest(changed=not deferred)
        self._steps += 1

    def after_step(self) -> None:
        self._at_next_step = False
        self._extra.release_dicts()

    def end(self, finished: bool) -> bool:
        """Call ahead of the last save. Says whether it must be made though its step is saved."""
        if finished:
            self._extra.release_dicts()
        return finished and self._defers and bool(self._extra.dicts)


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
        positions = state.tree(range(len(state.leaves)))
        seen = {i for path in state.objects for i in jax.tree.leaves(pytree.at(positions, path))}
        numbers = {i for i, leaf in enumerate(state.leaves) if dtype_of(leaf) is not None}
        self._unseen = numbers - seen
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

    def _require_kept(self, replaced: set[int]) -> None:
        if replaced:
            self._unseen = set()
            self._refuse()
            raise CannotResume(
                display.line(
                    f"This run could not be resumed: the loop has replaced "
                    f"{self._named(replaced)}, which `restore` was given and no wrapped step "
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
