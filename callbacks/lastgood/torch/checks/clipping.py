"""Measures how large the gradients were ahead of clipping, for a dashboard.

That is one more read of them, so a loop that is seen not to clip pays for it only now and then.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from lastgood.core.stats import ROUNDING
from lastgood.torch import _compat
from lastgood.torch.checks.fused import Launched, Readings
from lastgood.torch.inventory import TorchInventory
from lastgood.torch.state import TensorIndex

_LOOK_INTERVAL = 50  # attempts


class Clipping:
    """The clipping of one attempt.

    Attributes:
        factor: The gradients' norm after the backward pass, over that at the update.
    """

    def __init__(self, inventory: TorchInventory, index: TensorIndex, step: int) -> None:
        self.factor = 1.0
        self._inventory = inventory
        self._index = index
        self._measures = inventory.clips or step % _LOOK_INTERVAL == 0
        self._norms = Launched()
        self._gradients: list[Tensor | None] = []
        self._versions: list[int | None] = []
        self._before = self._after = 0.0

    def after_backward(self, gradients: list[Tensor | None]) -> None:
        if not self._measures:
            return
        pieces, names = self._inventory.check.launch("unclipped", gradients, self._index.gradients)
        scalers = self._index.state.scalers
        scale = _compat.loss_scale(scalers[0]) if scalers else None
        if scale is not None:
            pieces = [piece / scale.to(piece.device) for piece in pieces]
        self._norms = Launched(pieces, names)
        self._gradients = gradients
        self._versions = _compat.versions(gradients)

    def before_update(self) -> Launched:
        """The norms to read. Clipping writes to the gradients even where it changes nothing."""
        if self._gradients:
            self._inventory.clips = self._versions != _compat.versions(self._gradients)
            self._gradients = []
        return self._norms

    def add(self, unclipped: Readings, names: Sequence[str], norm: float) -> None:
        """Takes one optimizer's gradients, by their names and their norm at its update."""
        before = unclipped.by_name()
        self._before = math.hypot(self._before, *(before.get(name, 0.0) for name in names))
        self._after = math.hypot(self._after, norm)
        if 0 < self._before < math.inf and self._after:
            self.factor = self._before / self._after
            self._inventory.clips |= abs(self.factor - 1) > ROUNDING  # as through `data`
