"""Tells a `DynamicScale`'s ordinary overflow from its collapse. It works on traced leaves too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lastgood.detection.loss_scale import MIN_USEFUL_SCALE
from lastgood.flax.leaves import Leaf


def can_fall(scale: Leaf, minimum: float | None) -> Any:
    """Whether an overflow at this scale is still the scaler's own business."""
    return (scale >= MIN_USEFUL_SCALE) & (scale > (minimum or 0))


class LossScale(NamedTuple):
    """The positions of a `DynamicScale`'s two leaves, and the least scale that it may take."""

    scale: int
    finite_steps: int
    minimum: float

    def overflowed(self, old: Sequence[Leaf], new: Sequence[Leaf]) -> Any:
        return (new[self.finite_steps] == 0) & (new[self.scale] <= old[self.scale])

    def collapsed(self, old: Sequence[Leaf], new: Sequence[Leaf]) -> Any:
        """Whether the step overflowed with no room left to fall."""
        return self.overflowed(old, new) & (can_fall(old[self.scale], self.minimum) ^ True)
