"""Notices the parts of a restored state that the loop changes out of the guard's sight."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable

import jax

from lastgood.core import display
from lastgood.core.errors import CannotResume
from lastgood.flax import pytree
from lastgood.flax.leaves import Leaf, dtype_of, is_deleted, is_stream
from lastgood.flax.state import JaxState
from lastgood.runtime.distributed import Communicator

_WATCHED_CALLS = 10  # after the last one that took a new part
_MAX_COPIED = 2**20  # bytes of one array
_MAX_COPIES = 8  # for one part
_SHOWN = 3
_ADVICE = "Pass it to a wrapped step, or keep it in a dict in `extra`."


class UnseenParts:
    """Watches the leaves that `restore` was given, and that no wrapped step has taken.

    Checkpoints hold them as they were then. That is right for a frozen base or a network whose turn
    has not come, and wrong for an average that the loop updates. To tell them apart, the guard
    holds copies of a few small arrays of each part, and sees whether the loop lets go of them.

    Attributes:
        idle_steps: The count of wrapped functions that have not been called yet.
    """

    def __init__(self, state: JaxState, comm: Communicator, refuse: Callable[[], None]) -> None:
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
        lent, self._lent = self._lent, {}
        originals = {i: original() for i, (original, _) in lent.items()}
        for i, (_, copy) in lent.items():
            if originals[i] is not None:
                self._exchange(i, copy, originals[i])
        self._replaced = [i for i, original in originals.items() if original is None]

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
