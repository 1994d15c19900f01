"""`Inventory`: all that a step can change. This is the part that knows no framework.

An entry is trained (weights and moments), carried (buffers, tensors in attributes), frozen, or
moving (counters, random streams, other Python state). A framework's subclass has the first three.
The moving ones are found here: by a walk around a run's first calls and then ever more seldom, and
by what each rerun is seen to change.
"""

import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from lastgood.core.errors import CannotRerun
from lastgood.runtime.capture import Bindings, Bytes, Capture, Entry, Items, RandomStream, Values
from lastgood.runtime.walk import MAX_OBJECTS, Roots, TooMuchState, Walk, shared_with_threads

_FIRST_WALKS = 4  # calls. After those, one whose number is a power of two is walked around

# What is worth a copy ahead of every call.
_MAX_MOVING_ITEMS = 4096
_MAX_MOVING_BYTES = 2**20
_PRUNE_INTERVAL = 64  # calls

# Bytes of the arrays that a walk finds, smallest first. One beyond the first budget is copied for a
# rerun only if it has changed since it was first seen. Those beyond both are only sampled.
_MAX_COPIED = 2**26
_MAX_DIGESTED = 2**28

log = logging.getLogger("lastgood")


class Inventory:
    """Knows which of the entries that a step can reach have been seen to move.

    Attributes:
        refusal: Why no more reruns are made, once one has left a trace.
        on_trace: Is told of that trace, for the journal.
    """

    def __init__(self) -> None:
        self.refusal: str | None = None
        self.on_trace: Callable[[str], None] = lambda reason: None
        self.forget_moving()

    def forget_moving(self) -> None:
        """Lets go of the user's objects."""
        self._calls = 0
        self._roots: dict[Hashable, Roots] = {}  # by kind of call
        self._moving: dict[int, Entry] = {}  # by the id of what changes, as the next two are
        self._seen_to_change: set[int] = set()
        self._digests: dict[int, int] = {}  # of the large arrays, as first seen
        self._rebound: dict[tuple[int, Any], tuple[Bindings, Any]] = {}  # names of containers
        self._under_way: Capture | None = None  # from before a call that is walked around

    def new_walk(self, roots: Roots, shared: set[int]) -> Walk:
        """A framework's own walk, which also starts from the state that it was given."""
        return Walk(roots, shared)

    def walk(self, roots: Roots, for_rerun: bool = False) -> Walk:
        """All that can be reached. It raises `CannotRerun` if that is too much."""
        shared = shared_with_threads() & self._seen_to_change if for_rerun else set()
        try:
            walk = self.new_walk(roots, shared)
        except TooMuchState:
            raise CannotRerun(f"the step can reach more than {MAX_OBJECTS:,} objects") from None
        if for_rerun:
            walk.go_far()
        arrays = [entry for entry in walk.entries.values() if isinstance(entry, Values)]
        total = 0
        for array in sorted(arrays, key=lambda array: array.nbytes):
            total += array.nbytes
            key = id(array.owner)
            if total > _MAX_COPIED + _MAX_DIGESTED:
                array.read_as = "mark"
                if for_rerun and key in self._seen_to_change:
                    raise CannotRerun(
                        f"the step writes to `{array.name}`, which is too large to copy"
                    )
            elif for_rerun:
                is_steady = total > _MAX_COPIED and array.digest() == self._digests.get(key)
                array.read_as = "digest" if is_steady else "copy"
            elif total > _MAX_COPIED or array.nbytes > _MAX_MOVING_BYTES:
                del walk.entries[key]
                if total > _MAX_COPIED and key not in self._digests:
                    self._digests[key] = array.digest()
        return walk

    def before_call(self, kind: Hashable, roots: Callable[[], Roots]) -> Capture:
        """The moving entries, as a call finds them. `kind` tells one step function from another."""
        calls = self._calls
        self._calls += 1
        self._under_way = None
        try:
            if calls < _FIRST_WALKS or calls.bit_count() == 1 or kind not in self._roots:
                self._roots[kind] = roots()
                return self._begin_learning()
            if calls % _PRUNE_INTERVAL == 0:  # a log of every step would take ever longer to copy
                self._moving = {key: e for key, e in self._moving.items() if _is_cheap(e)}
            return Capture([*self._moving.values(), *map(_entry_in, self._rebound.values())])
        except Exception as error:  # a walk may meet any object, and that must not end a run
            log.debug("Could not capture the Python state of a step: %r", error)
            self._moving.clear()
            return Capture()

    def after_call(self) -> None:
        before, self._under_way = self._under_way, None
        # Much is set up in a first call, and never changes again.
        if before and self._calls > 1:
            with suppress(Exception):
                self.note_changes(before)

    def note_changes(self, before: Capture) -> list[str]:
        """Takes what a call or its rerun has changed for moving, and names it."""
        changes = before.differences()
        for entry, value in before.of(changes).saved:
            key = id(entry.owner)
            self._seen_to_change.add(key)
            self._watch(entry)
            if not isinstance(entry, Bindings):
                continue
            # A step may use up, item by item, a list that an earlier step has made.
            for name, now in entry.read().items():
                if type(now) in (list, dict) and now is not value.get(name):
                    self._rebound[key, name] = entry, name
        return list(changes.values())

    def _begin_learning(self) -> Capture:
        walk = self.walk([root for roots in self._roots.values() for root in roots])
        found = self._under_way = Capture(walk.entries.values())
        reached = {id(entry.owner) for entry in found.entries}
        self._seen_to_change &= reached
        self._rebound = {
            place: bound for place, bound in self._rebound.items() if place[0] in reached
        }
        self._moving = {id(entry.owner): entry for entry in walk.nearest if _is_cheap(entry)}
        may_draw = self._runs_python()
        for entry in found.entries:
            is_stream = may_draw and isinstance(entry, RandomStream)
            if is_stream or id(entry.owner) in self._seen_to_change:
                self._watch(entry)
        return found

    def _runs_python(self) -> bool:
        """Whether a step may draw from a generator at any call, though it has not been seen to."""
        return True

    def _watch(self, entry: Entry) -> None:
        if _is_cheap(entry):
            self._moving[id(entry.owner)] = entry


def _entry_in(place: tuple[Bindings, Any]) -> Entry:
    """That of the list or dict which a name is now bound to, or an empty one."""
    holder, name = place
    value: Any = holder.read().get(name)
    if type(value) not in (list, dict) or len(value) > _MAX_MOVING_ITEMS:
        value = []
    return (Bindings if type(value) is dict else Items)(holder.name_of(name), value)


def _is_cheap(entry: Entry) -> bool:
    if isinstance(entry, Values):
        return entry.read_as == "copy" and entry.nbytes <= _MAX_MOVING_BYTES
    return type(entry) not in (Bindings, Bytes, Items) or len(entry.owner) <= _MAX_MOVING_ITEMS
