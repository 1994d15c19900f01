"""The gradients that an accumulation has gathered and no update has used, for a checkpoint."""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from lastgood.detection.finite import FiniteChecker
from lastgood.torch import _compat, digest, raw
from lastgood.torch.optimizers import gradients_of, weights_of
from lastgood.torch.protect import suspects_in

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_OVERWRITTEN = -1  # which is no digest


class PendingGradients:
    """Those of some optimizers as they are now. It makes no copy."""

    def __init__(self, trainer: "Trainer", optimizers: Collection[int]) -> None:
        named = _weights(trainer, optimizers)
        self._gradients = {name: weight.grad for name, weight in named if weight.grad is not None}
        self._versions = _compat.versions([*self._gradients.values()])

    def digest(self) -> int | None:
        """Shows a resume whether it has got them back. None if there are none."""
        if not self._is_intact():
            return _OVERWRITTEN
        return digest.of_tensors(self._gradients.values()) if self._gradients else None

    def dump(self) -> dict[str, Tensor]:
        """Empty if a checkpoint cannot hold them, as when they are shards or not finite."""
        gradients = self._gradients
        is_whole = self._is_intact() and all(type(g) is Tensor for g in gradients.values())
        return gradients if is_whole and not suspects_in(gradients, FiniteChecker()) else {}

    def _is_intact(self) -> bool:
        return _compat.versions([*self._gradients.values()]) == self._versions


def versions(optimizer: Optimizer) -> list[int | None]:
    """They change with each backward pass that reaches its weights, and keep no gradient alive."""
    return _compat.versions(gradients_of(weights_of(optimizer)))


def load(trainer: "Trainer", saved: Mapping[str, Tensor]) -> set[int]:
    """Gives the weights their gradients, and returns the positions of their optimizers."""
    optimizers = {int(name.partition(".")[0]) for name in saved}
    for name, weight in _weights(trainer, optimizers):
        if name in saved and saved[name].shape == raw.shape_of(weight):
            weight.grad = saved[name].to(weight, copy=True)
    return optimizers


def _weights(trainer: "Trainer", optimizers: Collection[int]) -> Iterator[tuple[str, Tensor]]:
    """Each is named by its optimizer's position and by its own."""
    for position, optimizer in enumerate(trainer.optimizers):
        for index, weight in enumerate(weights_of(optimizer) if position in optimizers else ()):
            yield f"{position}.{index}", weight
