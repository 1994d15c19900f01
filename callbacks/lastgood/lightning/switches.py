"""What a fit's hooks have switched in its model, which none of Lightning's checkpoints holds.

A callback may thaw a backbone in one epoch. A resume in a later one would leave that frozen.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_VALUES = (bool, int, float, type(None))


class Switches:
    """Which weights train, each layer's mode and options, and which weights and schedulers exist.

    Only what differs from when this was made, ahead of the first epoch, is saved. So a program
    that is resumed with other settings keeps them.

    Attributes:
        changed: Those that differed at the last call to `note`.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._at_start = self._read().items()
        self.changed: dict[str, Any] = {}

    def note(self) -> None:
        """Call while the model is set up for training, and not for validation or an export."""
        self.changed = dict(self._read().items() - self._at_start)

    def load(self, saved: dict[str, Any]) -> None:
        self.changed = saved
        for name, owner, key in self._places():
            value = saved.get(f"{name}.{key}", getattr(owner, key))
            if value != getattr(owner, key):
                setattr(owner, key, value)

    def lacks(self, saved: dict[str, Any]) -> set[str]:
        """The names of the weights, layers and schedulers that the fit does not have now."""
        return {path.rpartition(".")[0] for path in saved.keys() - self._read().keys()}

    def _read(self) -> dict[str, Any]:
        return {f"{name}.{key}": getattr(owner, key) for name, owner, key in self._places()}

    def _places(self) -> Iterator[tuple[str, object, str]]:
        """Each switch, as its owner's name, that owner and the attribute."""
        module = self._trainer.lightning_module
        for name, weight in module.named_parameters():
            yield name, weight, "requires_grad"
        for name, layer in module.named_modules():
            # A layer declares its options, such as a dropout's rate, for TorchScript.
            for key in ("training", *getattr(type(layer), "__constants__", ())):
                if type(vars(layer).get(key, ...)) in _VALUES:
                    yield name, layer, key
        for place, config in enumerate(self._trainer.lr_scheduler_configs):
            yield f"scheduler {place} ({type(config.scheduler).__name__})", config, "frequency"
