"""Holds, rolls back and saves the modules beside the model, such as a reference model or a teacher.

Only what is seen to change is saved or goes into a snapshot, since the rest may be as large as the
model. It is seen by its digest: an update through `data` leaves no other mark.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor
from transformers import Trainer

from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.runtime.distributed import Communicator
from lastgood.storage.schema import OwnParts
from lastgood.torch import _compat as torch_compat
from lastgood.torch import digest, dtensor, raw
from lastgood.torch.capture.copies import CopyTarget, TensorCopy
from lastgood.torch.capture.entries import StateEntry
from lastgood.torch.checkpoint import own_parts
from lastgood.torch.optimizers import weights_of
from lastgood.torch.protect import nan_suspects
from lastgood.torch.state import SMALL_FROZEN, smallest_within
from lastgood.transformers import side_tensors, weights
from lastgood.transformers.side_tensors import SideTensor

_WATCHED_STEPS = 4  # whose beginnings show what changes in each. The first may have a rate of 0

_Digests = dict[str, int | None]

log = logging.getLogger("lastgood")


class SideModules:
    """Finds their tensors afresh for each use, and by name, since a module may be replaced.

    Args:
        folder: Where the copies of first values go. None for the temp folder.

    Attributes:
        carried: The places of the tensors that change in every step, which a skip must hold.
    """

    def __init__(self, trainer: Trainer, folder: Path | None) -> None:
        self.carried: dict[str, tuple[object, str]] = {}
        self._trainer = trainer
        self._folder = folder
        self._first_digests: _Digests = {}
        self._first_values: dict[str, TensorCopy] = {}
        self._changed: set[str] = set()
        self._watched: list[_Digests] = []  # as each of the last steps began
        self._steps_to_watch = 0

    def start(self) -> None:
        """Call once the callbacks have begun, and ahead of `load`.

        A rollback may go to before a tensor's first change. So small ones get one copy on disk, as
        do those of a callback that are shaped like trained weights: it may mix the two much later.
        """
        found = {name: side for name, side in self._look()[0].items() if side.place}
        self._steps_to_watch = _WATCHED_STEPS if found else 0
        shapes = set(map(raw.shape_of, self._trained()))
        tensors = [side.tensor for side in found.values()]
        small = set(map(id, smallest_within(tensors, SMALL_FROZEN)))
        file = None
        with suppress(OSError):  # a rollback says so if it then lacks one
            for name, (tensor, _, is_callbacks) in found.items():
                if id(tensor) in small or (is_callbacks and raw.shape_of(tensor) in shapes):
                    file = file or SnapshotFile(self._folder)
                    self._first_values[name] = TensorCopy(tensor, file)

    def close(self) -> None:
        self.carried.clear()
        self._first_values.clear()

    def begin_step(self) -> None:
        """Looks only in the first steps, and in those after a tensor's first change."""
        if not self._steps_to_watch:
            self._watched = []
            return
        self._steps_to_watch -= 1
        found, digests = self._look()
        self._watched = [*self._watched[-2:], digests]
        for name, side in found.items():
            if side.place and len({seen[name] for seen in self._watched if name in seen}) == 3:
                self.carried[name] = side.place

    # Snapshots.

    def copy(self, to: CopyTarget) -> dict[str, TensorCopy | int | None]:
        """A copy of each tensor that has changed and is not carried, and the others' digests."""
        found, digests = self._look()
        copied = self._changed - self.carried.keys()
        return {
            name: TensorCopy(tensor, to) if place and name in copied else digests[name]
            for name, (tensor, place, _) in found.items()
        }

    def restore(self, saved: Mapping[str, TensorCopy | int | None]) -> None:
        """Call once the model is back: a teacher that had not yet changed may be its copy."""
        found, digests = self._look()
        differing = [name for name in found if saved.get(name, digests[name]) != digests[name]]
        trained = self._trained() if differing else []
        pairs = zip(digest.of_each(trained), trained, strict=True)
        equals = {(value, weight.shape): weight for value, weight in pairs}
        lost = []
        for name in differing:
            tensor, wanted = found[name].tensor, saved[name]
            if wanted == self._first_digests[name]:
                wanted = self._first_values.get(name, wanted)
            if isinstance(wanted, TensorCopy):
                _assign(tensor, wanted.load())
            elif (wanted, tensor.shape) in equals:
                _assign(tensor, equals[wanted, tensor.shape].detach())
            else:
                lost.append(name)
        if lost:
            log.warning(
                "%d tensors beside the model stay as they are, such as %s. They had never changed "
                "before the abandoned steps, and so the guard has no copy.",
                len(lost),
                lost[0],
            )

    # Checkpoints.

    def parts(self, comm: Communicator) -> OwnParts:
        """On rank 0 those that have changed, and elsewhere those that differ from its own."""
        found, _ = self._look()
        changed = set().union(*comm.all_gather(self._changed))
        if not changed:
            return []
        parts = {name: side.tensor.detach() for name, side in found.items() if name in changed}
        spoilt = [suspect.name for suspect in nan_suspects(parts, scalars=True)]
        if spoilt:
            log.warning("%s is left out of a checkpoint, since it holds NaN.", spoilt[0])
        sound = {name: part for name, part in parts.items() if name not in spoilt}
        own = own_parts.differing({(name,): part for name, part in sound.items()}, comm)
        return [[[name], part] for name, part in sound.items()] if comm.is_rank_zero else own

    def load(self, folder: Path, rank: int) -> None:
        """What a checkpoint lacks had not changed by then."""
        parts = (part for r in sorted({0, rank}) for part in weights.read_own(folder, r, "beside"))
        saved = {name: value for (name,), value in parts}
        self.restore({n: first for n, first in self._first_digests.items() if n not in saved})
        for name, (tensor, _, _) in side_tensors.find(self._trainer).items():
            if name in saved and saved[name].shape == tensor.shape:
                _assign(tensor, saved.pop(name))
                self._changed.add(name)
        if saved:
            log.warning("%s is not loaded, since the run has no such tensor yet.", min(saved))

    def _look(self) -> tuple[dict[str, SideTensor], _Digests]:
        found = side_tensors.find(self._trainer)
        values = digest.of_each([side.tensor for side in found.values()])
        digests = dict(zip(found, values, strict=True))
        self._first_digests = digests | self._first_digests
        changed = {name for name in found if digests[name] != self._first_digests[name]}
        if any(found[name].place for name in changed - self._changed):
            self._steps_to_watch = _WATCHED_STEPS
        self._changed |= changed
        self.carried = {n: s.place for n, s in found.items() if s.place and n in self.carried}
        return found, digests

    def _trained(self) -> list[Tensor]:
        assert self._trainer.optimizer is not None
        optimized = weights_of(torch_compat.unwrap_optimizer(self._trainer.optimizer))
        return [dtensor.local(weight) for weight in optimized if weight.requires_grad]


class SideEntry(StateEntry):
    __slots__ = ("_to",)

    def __init__(self, modules: SideModules, to: CopyTarget) -> None:
        super().__init__("modules beside the model", modules)
        self._to = to

    def read(self) -> object:
        return self.owner.copy(self._to)

    def write(self, value: object) -> None:
        self.owner.restore(value)


def _assign(tensor: Tensor, value: Tensor) -> None:
    if tensor.shape == value.shape:
        tensor.data.copy_(value)
    else:
        tensor.data = value.to(tensor.device, copy=True)
