"""`Window`: the calls since the last verdict, and the one way to run them again with no trace."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

from lastgood.core.errors import CannotRerun
from lastgood.runtime.capture import Bindings, Capture, Entry, Items, Values
from lastgood.runtime.fence import Fenced, RerunFence
from lastgood.runtime.inventory import Inventory
from lastgood.runtime.walk import ATOMS, Roots, Walk


class Window:
    """Keeps the Python state that each call of one step has met. A framework adds the calls.

    Attributes:
        not_rewound: What the last rerun has changed though it had not been put back to before the
            step. That rerun may have gone another way than the step did.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.not_rewound: list[str] = []
        self._inventory = inventory
        self._starts: list[Capture] = []
        self._roots: dict[Hashable, Callable[[], Roots]] = {}
        self._walk: Walk | None = None

    def before_call(self, kind: Hashable, roots: Callable[[], Roots]) -> None:
        """Call just ahead of the user's code, and the inventory's `after_call` behind it.

        Args:
            kind: Tells one step function from another.
            roots: Gives the function, and whatever else the call is handed that outlasts it.
        """
        self._roots[kind] = roots
        self._starts.append(self._inventory.before_call(kind, roots))

    @contextmanager
    def rewound(
        self, before: Capture, also: Iterable[Entry] = (), last: Iterable[Entry] = ()
    ) -> Iterator[Walk]:
        """A block that begins with the state from before the step, and leaves it as it is now.

        Args:
            before: The framework's own entries, as they were before the step.
            also: More entries that a rerun may change, and that no walk finds.
            last: Entries to restore if they still differ once all the others are restored.

        Raises:
            CannotRerun: The block was not entered, was stopped at a fence, or has left a trace.
        """
        inventory = self._inventory
        if inventory.refusal:
            raise CannotRerun(inventory.refusal)
        if self._walk is None:
            roots = [root for get_roots in self._roots.values() for root in get_roots()]
            self._walk = inventory.walk(roots, for_rerun=True)
        walk = self._walk
        start = self._starts[0] + before if self._starts else before
        recorded = [entry for capture in self._starts for entry in capture.entries]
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
            self._put_back(now, walk, start)

    def go_to_call(self, position: int) -> None:
        """Within a rerun, does what the loop did to its counters ahead of this call.

        Whatever else the calls hand on to each other is the rerun's own.
        """
        for entry, bound in (
            self._starts[position].saved if 0 < position < len(self._starts) else ()
        ):
            if isinstance(entry, Bindings):
                entry.restore(
                    entry.read() | {k: v for k, v in bound.items() if type(v) in _NUMBERS}
                )

    def _put_back(self, now: Capture, walk: Walk, start: Capture) -> None:
        rewound = {id(entry.owner) for entry in (*start.entries, *walk.at_fence)}
        new = now.of(e for e in walk.entries.values() if id(e.owner) not in rewound).differences()
        changed = now.restore()
        self.not_rewound = list(new.values())
        self._inventory.note_changes(new)
        # One digest of the arrays that are too large to copy does for all reruns of this step.
        for key, entry in list(walk.entries.items()):
            if isinstance(entry, Values) and entry.read_as == "digest":
                del walk.entries[key]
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
