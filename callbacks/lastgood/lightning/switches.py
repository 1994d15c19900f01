"""What a fit's hooks have switched in its model, which none of Lightning's checkpoints holds.

A callback may thaw a backbone in one epoch. A resume in a later one would leave that frozen.
"""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lastgood.core.incident import listed

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_VALUES = (bool, int, float, type(None))

log = logging.getLogger("lastgood")


class Switches:
    """Which weights train, each layer's mode and options, and which weights and schedulers exist.

    Only what differs from the first call to `note`, ahead of the first epoch, is saved. It is
    loaded only where the program starts as it did then, so one with other settings keeps them.

    Attributes:
        changed: The first and the latest value of each that differed at the last `note`.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._first: dict[str, Any] = {}
        self.changed: dict[str, Any] = {}

    def note(self) -> None:
        """Call while the model is set up for training, and not for validation or an export."""
        now = {path: getattr(owner, key) for path, owner, key in self._places()}
        first = self._first = self._first or now
        self.changed = {path: (first.get(path), v) for path, v in now.items() - first.items()}

    def load(self, saved: dict[str, Any]) -> None:
        frozen = []
        for path, owner, key in self._places():
            if path in saved and saved[path][0] == self._first.get(path):
                if key == "requires_grad" and getattr(owner, key) and not saved[path][1]:
                    frozen.append(path.rpartition(".")[0])
                setattr(owner, key, saved[path][1])
        if frozen:  # the user may have removed that hook, for the weights to train
            log.warning(
                "The resume freezes what a hook had frozen in the checkpoint: %s.", listed(frozen)
            )

    def lacks(self, saved: dict[str, Any]) -> set[str]:
        """The names of the weights, layers and schedulers that the fit does not have now."""
        present = {path for path, _, _ in self._places()}
        return {path.rpartition(".")[0] for path in saved.keys() - present}

    def _places(self) -> Iterator[tuple[str, object, str]]:
        """Each switch, as its dotted name, its owner and the attribute."""
        module = self._trainer.lightning_module
        for name, weight in module.named_parameters():
            yield f"{name}.requires_grad", weight, "requires_grad"
        for name, layer in module.named_modules():
            # A layer declares its options, such as a dropout's rate, for TorchScript.
            for key in ("training", *getattr(type(layer), "__constants__", ())):
                if type(vars(layer).get(key, ...)) in _VALUES:
                    yield f"{name}.{key}", layer, key
        for place, config in enumerate(self._trainer.lr_scheduler_configs):
            name = f"scheduler {place} ({type(config.scheduler).__name__})"
            yield f"{name}.frequency", config, "frequency"
