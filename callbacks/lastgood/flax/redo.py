"""`RedoLog`: how leaves that a step has donated, and of which there is no copy, are made again."""

from collections.abc import Callable, Sequence
from itertools import compress
from operator import is_not
from typing import NamedTuple

from lastgood.flax.capture import copy_at_risk, from_host, is_made_of
from lastgood.flax.leaves import Leaf, is_array, is_deleted, local_nbytes, pick, replaced

Redo = Callable[[list[Leaf]], tuple[list[Leaf], Leaf]]  # makes one step again, on these leaves

# The batches and the edits in a log may take this share of the state's bytes, or the least below.
_SHARE = 0.25
_LEAST_BYTES = 2**24


class _LoggedStep(NamedTuple):
    """`edits` are the leaves, by position, that it was given in place of the last step's."""

    edits: dict[int, Leaf]
    redo: Redo


class RedoLog:
    """A copy of the state on the host, which is most often a snapshot, and the steps since.

    Attributes:
        base: That copy. It is empty if the log leads nowhere.
    """

    def __init__(self) -> None:
        self.start([], 0)

    def __len__(self) -> int:
        return len(self._steps)

    def start(self, base: Sequence[object], state_bytes: int) -> None:
        self.base = base
        self._steps: list[_LoggedStep] = []
        self._edits: dict[int, Leaf] = {}  # for the next step
        self._end: list[Leaf] | None = None  # the leaves that the steps lead to
        self._batch_arrays: set[int] = set()  # by id, since many steps may be given the same
        self._room = max(_SHARE * state_bytes, _LEAST_BYTES)

    def clear(self) -> None:
        if self.base:
            self.start([], 0)

    def close(self) -> None:
        """It takes no more steps. Those that it has stay for a verdict that is late."""
        self._room = -1

    def end_step(self) -> None:
        if self._room < 0:
            self.clear()

    def follow(self, leaves: list[Leaf]) -> bool:
        """Makes the log lead to these leaves. If it has no room for that, it is closed."""
        if len(self.base) != len(leaves) or self._room < 0:
            return False
        if self._end is None:
            edited = [i for i, leaf in enumerate(leaves) if not is_made_of(self.base[i], leaf)]
        else:
            edited = [*compress(range(len(leaves)), map(is_not, self._end, leaves))]
        self._room -= sum(map(local_nbytes, filter(is_array, pick(leaves, edited))))
        if self._room < 0:
            return False
        if edited:
            self._edits.update(zip(edited, copy_at_risk(pick(leaves, edited)), strict=True))
        return True

    def add(self, redo: Redo, batch: list[Leaf], result: list[Leaf]) -> None:
        """Takes a step that began from the leaves last given to `follow`."""
        self._steps.append(_LoggedStep(self._edits, redo))
        self._edits = {}
        self._end = result
        for array in batch:
            if is_array(array) and id(array) not in self._batch_arrays:
                self._batch_arrays.add(id(array))
                # A step that has donated its batch cannot be made again.
                self._room = -1 if is_deleted(array) else self._room - local_nbytes(array)

    def go_back_to(self, redo: Redo) -> bool:
        """Forgets that step and any later one, and says whether it had it.

        Call `leads_to` once the leaves from before it are back.
        """
        position = next((i for i, step in enumerate(self._steps) if step.redo is redo), None)
        if position is not None:
            self._edits = self._steps[position].edits
            del self._steps[position:]
        return position is not None

    def leads_to(self, leaves: list[Leaf]) -> None:
        self._end = leaves

    def remake(self) -> tuple[list[Leaf], list[Leaf]]:
        """The leaves that the last step has left, and the same with the edits since."""
        leaves = [from_host(copy) for copy in self.base]
        for step in self._steps:
            leaves, _ = step.redo(_edited(leaves, step.edits))
        return leaves, _edited(leaves, self._edits)


def _edited(leaves: list[Leaf], edits: dict[int, Leaf]) -> list[Leaf]:
    return replaced(leaves, [*edits], copy_at_risk([*edits.values()]))
