"""Tensors that are too large to copy at every step, and the checks that they stay as they are."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.torch import _compat, digest
from lastgood.torch.capture.copies import CopyTarget, TensorCopy
from lastgood.torch.capture.entries import StateEntry
from lastgood.torch.state import TensorIndex, nbytes, smallest_within
from lastgood.torch.tree import NamedTensor

_SMALL = 2**20  # bytes of frozen weights that go into each snapshot, like any others
_MAX_COPIED = 2**31  # bytes of them that are written to disk, beyond the size of the trained ones

log = logging.getLogger("lastgood")


class SteadyTensors:
    """Watches the large frozen weights and attributes, of which a step has no copy.

    A version counter shows most writes at once, and a digest shows the rest before a skip is
    claimed. A tensor that a step has changed is carried from then on.
    """

    def __init__(self) -> None:
        self._carried = _compat.WeakIdKeyDictionary()
        self._digests = _compat.WeakIdKeyDictionary()  # each with the version that it is for
        self._watched: list[NamedTensor] = []
        self._versions: list[int | None] = []

    @property
    def is_watching(self) -> bool:
        return bool(self._watched)

    def carried_among(self, large: Sequence[NamedTensor]) -> list[Tensor]:
        watched = {id(tensor) for _, tensor in self._watched}
        return [
            tensor for _, tensor in large if tensor in self._carried and id(tensor) not in watched
        ]

    def begin_step(self, large: Sequence[NamedTensor], budget: int, thorough: bool) -> list[Tensor]:
        """Returns those that are to be copied, within `budget` bytes, and watches the others."""
        changed = [t for _, t in large if t in self._carried] if self._carried else []
        carried = smallest_within(changed, budget)
        copied = set(map(id, carried))
        self._watched = [named for named in large if id(named[1]) not in copied]
        tensors = [tensor for _, tensor in self._watched]
        self._versions = _compat.versions(tensors)
        if thorough:
            self.note_digests(zip(tensors, digest.of_each(tensors), strict=True))
        return carried

    def note_digests(self, digests: Iterable[tuple[Tensor, int | None]]) -> None:
        """Takes some from between two steps."""
        for tensor, value in digests:
            version = _compat.versions([tensor])
            known_version, known = self._digests.get(tensor, (None, None))
            self._digests[tensor] = version, value
            if known_version != version or known == value:
                continue
            # Written through `data`. A large attribute is most often data that the loop refills.
            if isinstance(tensor, nn.Parameter):
                self._carried[tensor] = True
            else:
                self._digests[tensor] = None, None

    def find_changed(self, by_value: bool) -> list[str]:
        """The names of those that have changed since the step began, or since their last digest."""
        tensors = [tensor for _, tensor in self._watched]
        versions = _compat.versions(tensors)
        if versions == self._versions and not by_value:
            return []
        changed = []
        values = digest.of_each(tensors) if by_value else [None] * len(tensors)
        for (name, tensor), before, now, value in zip(
            self._watched, self._versions, versions, values, strict=True
        ):
            known_version, known = self._digests.get(tensor, (None, None))
            if value != known if by_value and known_version == [before] else now != before:
                self._carried[tensor] = True
                self._digests.pop(tensor, None)
                changed.append(name)
        return changed


class _FrozenWeight(NamedTuple):
    """A weight as it was first seen. `copy` is None if it is too large for one."""

    name: str
    weight: Tensor
    digest: int | None
    copy: TensorCopy | None


class FrozenWeights(StateEntry):
    """The weights that no optimizer trains. All snapshots share one copy of them, on disk.

    Each snapshot compares their digests. One that has changed, as an average does, goes into every
    snapshot from then on.

    Attributes:
        owner: Those that the newest snapshot has left out, by id.
    """

    __slots__ = ("_changing", "_folder")

    def __init__(self, folder: Path | None) -> None:
        super().__init__("frozen weights", {})
        self._folder = folder
        self._changing = _compat.WeakIdKeyDictionary()

    def nbytes(self, index: TensorIndex) -> int:
        """Of those that the next snapshot is expected to leave out."""
        return sum(nbytes(weight) for _, weight in self._candidates(index))

    def refresh(self, index: TensorIndex) -> list[tuple[Tensor, int | None]]:
        """Call ahead of a snapshot. Returns each weight that it has read, with its digest."""
        candidates = self._candidates(index)
        weights = [weight for _, weight in candidates]
        budget = _MAX_COPIED + sum(map(nbytes, index.trainable))
        affordable = set(map(id, smallest_within(weights, budget)))
        digests = digest.of_each(weights)
        earlier, self.owner = self.owner, {}
        to: CopyTarget | None = None
        for (name, weight), value in zip(candidates, digests, strict=True):
            known = earlier.get(id(weight))
            if value is None or (known and known.digest != value):
                self._changing[weight] = True
                continue
            if known is None:
                copy = None
                if id(weight) in affordable:
                    copy, to = self._copy(weight, to)
                known = _FrozenWeight(name, weight, value, copy)
            self.owner[id(weight)] = known
        return list(zip(weights, digests, strict=True))

    def read(self) -> list[_FrozenWeight]:
        return list(self.owner.values())

    def write(self, value: list[_FrozenWeight]) -> None:
        """Only those that have changed."""
        digests = digest.of_each([frozen.weight for frozen in value])
        changed = [f for f, now in zip(value, digests, strict=True) if now != f.digest]
        for frozen in changed:
            if frozen.copy:
                frozen.copy.restore()
        if lost := [frozen.name for frozen in changed if not frozen.copy]:
            log.warning(
                "%d weights that were frozen have changed, such as %s. The snapshot has no copy "
                "of so large a base, so they stay as they are.",
                len(lost),
                lost[0],
            )

    def _candidates(self, index: TensorIndex) -> list[NamedTensor]:
        trained = set(map(id, index.trainable))
        found = [
            (name, weight)
            for name, weight in index.weights()
            if id(weight) not in trained and weight not in self._changing
        ]
        return found if sum(nbytes(weight) for _, weight in found) > _SMALL else []

    def _copy(self, weight: Tensor, to: CopyTarget | None) -> tuple[TensorCopy, CopyTarget]:
        """Also returns where the next copy should go. Host memory stands in for a full disk."""
        try:
            to = to or SnapshotFile(self._folder)
            return TensorCopy(weight, to), to
        except OSError:
            return TensorCopy(weight, "host"), "host"
