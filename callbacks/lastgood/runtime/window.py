"""`Window`: the calls since the last verdict, and the one way to run them again with no trace."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from lastgood.core.errors import CannotRerun
from lastgood.runtime.capture import Bindings, Capture, Entry, Items, RandomStream, Values
from lastgood.runtime.fence import Fenced, RerunFence
from lastgood.runtime.inventory import Inventory
from lastgood.runtime.walk import ATOMS, Roots, Walk


class Window:
    """Keeps the Python state that each call of one step has met. A framework adds the calls.

    Attributes:
        starts: For each call, the moving entries as it found them.
        not_rewound: What the last rerun has changed though it had not been put back to before the
            step. That rerun may have gone another way than the step did.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.not_rewound: list[str] = []
        self._inventory = inventory
        self.starts: list[Capture] = []
        self._roots: dict[Hashable, Callable[[], Roots]] = {}
        self._walk: Walk | None = None

    def before_call(self, kind: Hashable, roots: Callable[[], Roots]) -> None:
        """Call just ahead of the user's code, and the inventory's `after_call` behind it.

        Args:
            kind: Tells one step function from another.
            roots: Gives the function, and whatever else the call is handed that outlasts it.
        """
        self._roots[kind] = roots
        self.starts.append(self._inventory.before_call(kind, roots))

    def find_reach(self, more: Roots = ()) -> Walk:
        """All that a rerun may change. The first call decides, with any `more` roots.

        Raises:
            CannotRerun: That is too much, or an earlier rerun has left a trace.
        """
        if self._inventory.refusal:
            raise CannotRerun(self._inventory.refusal)
        if self._walk is None:
            roots = [root for get_roots in self._roots.values() for root in get_roots()]
            self._walk = self._inventory.walk([*roots, *more], for_rerun=True)
        return self._walk

    @contextmanager
    def rewound(
        self, before: Capture, also: Iterable[Entry] = (), last: Sequence[Entry] = ()
    ) -> Iterator[Walk]:
        """A block that begins with the state from before the step, and leaves it as it is now.

        Args:
            before: The framework's own entries, as they were before the step.
            also: More entries that a rerun may change, and that no walk finds.
            last: Entries to restore if they still differ once all the others are restored.

        Raises:
            CannotRerun: The block was not entered, was stopped at a fence, or has left a trace.
        """
        walk = self.find_reach()
        own = [c.of(e for e in c.entries if id(e.owner) not in walk.shared) for c in self.starts]
        start = before + own[0] if own else before
        recorded = [entry for capture in own for entry in capture.entries]
        now = Capture(dict.fromkeys([*also, *walk.entries.values(), *recorded, *last]))
        try:
            start.restore()
            with RerunFence(walk.is_fenced) as fence:
                for entry in dict.fromkeys([*walk.at_fence, *start.entries]):
                    _put_up(fence, entry)
                yield walk
        except Fenced as stop:
            raise CannotRerun(
                f"the step uses `{stop}`, an iterator, a queue or an object of another thread's, "
                "which could not be put back after a rerun"
            ) from None
        finally:
            self._put_back(now, walk, start, last)

    def go_to_call(self, position: int) -> None:
        """Within a rerun, does what the loop did to its numbers and generators ahead of this call.

        Whatever else the calls hand on to each other is the rerun's own.
        """
        for entry, value in self.starts[position].saved if 0 < position < len(self.starts) else ():
            if isinstance(entry, RandomStream):
                entry.restore(value)
            elif isinstance(entry, Bindings):
                numbers = {name: bound for name, bound in value.items() if type(bound) in _NUMBERS}
                entry.restore(entry.read() | numbers)
            elif isinstance(entry, Items) and _NUMBERS.issuperset(map(type, value)):
                entry.restore(value)

    def _put_back(self, now: Capture, walk: Walk, start: Capture, last: Sequence[Entry]) -> None:
        rewound = {id(entry.owner) for entry in (*start.entries, *walk.at_fence)}
        others = now.of(entry for entry in walk.entries.values() if id(entry.owner) not in rewound)
        try:
            self.not_rewound = self._inventory.note_changes(others)
        finally:
            changed = now.restore()
        self.not_rewound += [entry.name for entry in last if entry in changed]
        # Data that one rerun has left alone is not read again for the others of this step.
        far = [walk.entries[key] for key in walk.far & walk.entries.keys()]
        is_data = set(changed).isdisjoint(far)
        for key, entry in list(walk.entries.items()):
            is_digested = isinstance(entry, Values) and entry.read_as == "digest"
            if is_digested or (is_data and key in walk.far):
                del walk.entries[key]
        if not is_data:
            walk.far.clear()
        if left := now.of(changed).differences():
            name = next(iter(left.values()))
            raise self.refuse_more(f"running the step again has changed `{name}`")

    def refuse_more(self, trace: str) -> CannotRerun:
        """Journals a trace that a rerun has left, and gives the error to raise for it."""
        inventory = self._inventory
        inventory.refusal = f"{trace}, which could not be put back"
        inventory.on_trace(f"{inventory.refusal}. No step is run again from now on")
        return CannotRerun(inventory.refusal)


_NUMBERS = ATOMS - {type(None)}


def _put_up(fence: RerunFence, entry: Entry) -> None:
    if isinstance(entry, Bindings):
        bound = entry.read().items()
        entry.restore({key: fence.around(entry.name_of(key), value) for key, value in bound})
    elif isinstance(entry, Items):
        entry.restore([fence.around(entry.name, value) for value in entry.read()])
