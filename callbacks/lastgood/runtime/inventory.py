"""`Inventory`: all that a step can change. This is the part that knows no framework.

An entry is trained (weights and moments), carried (buffers, tensors in attributes), frozen, or
moving (counters, random streams, other Python state). A framework's subclass has the first three.
The moving ones are found here: by a walk around a run's first calls and then ever more seldom, and
by what each rerun is seen to change.
"""

from collections.abc import Callable, Hashable, Iterable

from lastgood.core.errors import CannotRerun
from lastgood.runtime.capture import Bindings, Capture, Entry, Items, RandomStream, Values
from lastgood.runtime.walk import MAX_OBJECTS, Roots, TooMuchState, Walk, shared_with_threads

_FIRST_WALKS = 4  # calls. After those, one whose number is a power of two is walked around

# What is worth a copy ahead of every call.
_MAX_MOVING_ITEMS = 4096
_MAX_MOVING_BYTES = 2**20

# Bytes of the arrays that a walk finds, smallest first. One beyond the first budget is copied for a
# rerun only if it has changed since it was first seen. Those beyond both are only sampled.
_MAX_COPIED = 2**26
_MAX_DIGESTED = 2**28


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
        if calls < _FIRST_WALKS or calls.bit_count() == 1 or kind not in self._roots:
            self._roots[kind] = roots()
            return self._begin_learning()
        return Capture(self._with_new_containers())

    def after_call(self) -> None:
        if self._under_way:
            self.note_changes(self._under_way.differences())
            self._under_way = None

    def note_changes(self, entries: Iterable[Entry]) -> None:
        """Takes entries that a call or its rerun has changed."""
        for entry in entries:
            self._seen_to_change.add(id(entry.owner))
            if _is_cheap(entry):
                self._moving[id(entry.owner)] = entry

    def _begin_learning(self) -> Capture:
        try:
            walk = self.walk([root for roots in self._roots.values() for root in roots])
        except CannotRerun:
            return Capture()
        found = self._under_way = Capture(walk.entries.values())
        streams = (entry for entry in found.entries if isinstance(entry, RandomStream))
        self._seen_to_change &= {id(entry.owner) for entry in found.entries}
        watched = self._seen_to_change | {id(entry.owner) for entry in (*walk.nearest, *streams)}
        self._moving = {
            id(entry.owner): entry
            for entry in found.entries
            if id(entry.owner) in watched and _is_cheap(entry)
        }
        return found

    def _with_new_containers(self) -> list[Entry]:
        """A step may use up, item by item, a list that an earlier step has made."""
        entries = [entry for entry in self._moving.values() if _is_cheap(entry)]
        for entry in map(self._moving.get, self._seen_to_change):
            if not isinstance(entry, Bindings):
                continue
            for name, value in entry.read().items():
                is_new = type(value) in (list, dict) and id(value) not in self._moving
                if is_new and len(value) <= _MAX_MOVING_ITEMS:
                    kind = Bindings if type(value) is dict else Items
                    entries.append(kind(entry.name_of(name), value))
        return entries


def _is_cheap(entry: Entry) -> bool:
    if isinstance(entry, Values):
        return entry.read_as == "copy" and entry.nbytes <= _MAX_MOVING_BYTES
    is_container = type(entry) in (Bindings, Items)
    return not is_container or len(entry.owner) <= _MAX_MOVING_ITEMS
