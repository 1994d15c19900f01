"""Copies of the weights that callbacks and plain attributes keep, known by their shapes."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor, nn

from lastgood.lightning import _compat
from lastgood.runtime.capture import Entry
from lastgood.torch import digest, raw, tree
from lastgood.torch.capture import entries
from lastgood.torch.capture.copies import CopyTarget
from lastgood.torch.inventory import TorchInventory

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def hold_averages(trainer: "Trainer", inventory: TorchInventory) -> Callable[[], None]:
    """Call once a step is rejected. Returns what takes back its hooks' updates of any average.

    The weights are as they were, so a copy of them that changes is an average, whatever its name.
    One that merely records them stays the same or grows, and is left alone.
    """
    held = []
    for owner, name in _copies(trainer, inventory):
        tensors = _tensors(owner, name)
        capture = inventory.copy_or_not(partial(_entries, owner, name), "host")
        held.append((owner, name, len(tensors), digest.of_tensors(tensors), capture))

    def undo() -> None:
        for owner, name, count, before, capture in held:
            now = _tensors(owner, name)
            if len(now) == count and digest.of_tensors(now) != before:
                capture.restore()

    return undo


def _copies(trainer: "Trainer", inventory: TorchInventory) -> Iterator[tuple[object, str]]:
    """Each as its owner and its attribute. Those that the inventory has are left out."""
    module = trainer.lightning_module
    live = [*module.parameters(), *module.buffers()]
    shapes = Counter(map(raw.shape_of, live))
    known = {(id(owner), name) for owner, name in inventory.index().state.ema}
    known |= {(id(module), name) for name in _compat.module_attributes(module)}
    for owner in (module, *_compat.callbacks(trainer)):
        for name in [name for name in vars(owner) if (id(owner), name) not in known]:
            tensors = _tensors(owner, name)
            alike = Counter(map(raw.shape_of, tensors)) & shapes
            is_copy = 2 * alike.total() > len(tensors) and any(len(shape) > 1 for shape in alike)
            if is_copy and not {*map(id, tensors)} <= {*map(id, live)}:
                yield owner, name


def _tensors(owner: object, name: str) -> list[Tensor]:
    found = []
    for _, leaf in tree.leaves(vars(owner).get(name), lambda v: isinstance(v, Tensor | nn.Module)):
        found += [leaf] if isinstance(leaf, Tensor) else [*leaf.parameters(), *leaf.buffers()]
    return found


def _entries(owner: object, name: str, to: CopyTarget) -> list[Entry]:
    """A callback's numbers go with its average, since they count the updates."""
    attributes = {} if isinstance(owner, nn.Module) else vars(owner)
    numbers = [key for key, value in attributes.items() if type(value) in (int, float)]
    bound = (entries.attribute(owner, key, to) for key in (name, *numbers))
    return [entries.Weights(_tensors(owner, name), to), *bound]
