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
    One that merely records them comes to equal them, or grows, and is left alone.
    """
    live = _tensors(trainer.lightning_module)
    held = []
    for owner, name in _copies(trainer, inventory, live):
        tensors = _tensors(vars(owner)[name])
        capture = inventory.copy_or_not(partial(_entries, owner, name), "host")
        held.append((owner, name, digest.of_each(tensors), capture))

    def undo() -> None:
        for owner, name, before, capture in held:
            now = digest.of_each(_tensors(vars(owner).get(name)))
            if len(now) == len(before) and now != before and {*now} - {*digest.of_each(live)}:
                capture.restore()

    return undo


def _copies(
    trainer: "Trainer", inventory: TorchInventory, live: list[Tensor]
) -> Iterator[tuple[object, str]]:
    """Each as its owner and its attribute. Those that the inventory has are left out."""
    module = trainer.lightning_module
    shapes = Counter(map(raw.shape_of, live))
    known = {(id(owner), name) for owner, name in inventory.index().state.ema}
    known |= {(id(module), name) for name in _compat.module_attributes(module)}
    for owner in (module, *_compat.callbacks(trainer)):
        for name in [name for name in vars(owner) if (id(owner), name) not in known]:
            tensors = _tensors(vars(owner)[name])
            alike = Counter(map(raw.shape_of, tensors)) & shapes
            is_copy = 2 * alike.total() > len(tensors) and any(len(shape) > 1 for shape in alike)
            if is_copy and not {*map(id, tensors)} <= {*map(id, live)}:
                yield owner, name


def _tensors(value: object) -> list[Tensor]:
    found = []
    for _, leaf in tree.leaves(value, lambda node: isinstance(node, Tensor | nn.Module)):
        found += [leaf] if isinstance(leaf, Tensor) else [*leaf.parameters(), *leaf.buffers()]
    return [t for t in found if not (nn.parameter.is_lazy(t) or t.is_meta)]


def _entries(owner: object, name: str, to: CopyTarget) -> list[Entry]:
    """A callback's numbers go with its average, since they count the updates."""
    attributes = {} if isinstance(owner, nn.Module) else vars(owner)
    numbers = [key for key, value in attributes.items() if type(value) in (int, float)]
    bound = (entries.attribute(owner, key, to) for key in (name, *numbers))
    return [entries.Weights(_tensors(vars(owner)[name]), to), *bound]
