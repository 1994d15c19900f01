"""Notices a loop that trains two states in turn under a guard that holds only one."""

import logging
import weakref
from collections import deque
from collections.abc import Callable

from lastgood.flax.leaves import Leaf, is_array

_REMEMBERED = 16

log = logging.getLogger("lastgood")


class RivalStates:
    """Warns once, since every checkpoint then has only the state that was stepped last."""

    def __init__(self) -> None:
        self._displaced: deque[weakref.ref[Leaf]] = deque(maxlen=_REMEMBERED)
        self._restored: Callable[[], Leaf] = lambda: None
        self._warned = False

    def note_step(self, marker: int | None, held: list[Leaf], given: list[Leaf]) -> None:
        """A state that another has displaced, and that then comes back, is its rival."""
        if marker is None or held[marker] is given[marker] or not is_array(held[marker]):
            return
        if any(displaced() is given[marker] for displaced in self._displaced):
            self._warn()
        self._displaced.append(weakref.ref(held[marker]))

    def note_restore(self, marker: int | None, given: list[Leaf]) -> None:
        found = marker is not None and is_array(given[marker])
        self._restored = weakref.ref(given[marker or 0]) if found else lambda: None

    def note_second_restore(self, marker: int | None, held: list[Leaf], given: list[Leaf]) -> None:
        """With no step since the first. To restore the same state again does no harm."""
        known = [self._restored(), *held]
        if marker is not None and not any(given[marker] is leaf for leaf in known):
            self._warn()

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "This guard was given two separate states, but keeps only one, so its checkpoints "
                "and rollbacks would mix them up. Restore them in one call, as in "
                "`one, two = guard.restore(one, two)`. Each step may then take either."
            )
