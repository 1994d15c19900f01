"""Reads a step's sizes from the check's sums of squares.

The gradients are out of sight, but a huge one shows in the optimizer's moments or in the weights.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from lastgood.detection.monitor import WeightNorm
from lastgood.detection.spikes import LOSS, OPTIMIZER_STATE_NORM, WEIGHT_NORM
from lastgood.flax.checks.layout import StateLayout

_ORDER = (WEIGHT_NORM, OPTIMIZER_STATE_NORM, LOSS)


class StatsReader:
    """Any leaf in the shape of a weight counts as a moment."""

    def __init__(self, layout: StateLayout, weights: Sequence[int]) -> None:
        self.checked = layout.checked
        self._layout = layout
        own, shapes = set(weights), {layout.shapes[i] for i in weights} - {()}
        entries = list(enumerate(layout.checked))
        self._weights = [at for at, i in entries if i in own]
        self._moments = [at for at, i in entries if i not in own and layout.shapes[i] in shapes]

    def sizes(self, squares: Any) -> dict[str, float]:
        sizes, values = {}, squares.tolist()
        for name, places in ((WEIGHT_NORM, self._weights), (OPTIMIZER_STATE_NORM, self._moments)):
            if places:
                sizes[name] = math.sqrt(sum(map(values.__getitem__, places)))
        if len(values) > len(self.checked):
            sizes[LOSS] = values[-1]
        return sizes

    def norms(self, squares: Any) -> list[WeightNorm]:
        layout, squares = self._layout, squares.tolist()
        places = ((at, self.checked[at]) for at in self._weights)
        return [
            WeightNorm(layout.names[i], len(layout.shapes[i]), math.sqrt(squares[at]))
            for at, i in places
        ]

    def looks_bad(self, squares: Any, limits: Any) -> Any:
        """On the device: whether the step is bad, or may be a spike. `limits` are `packed`."""
        loss = squares[-1] if len(squares) > len(self.checked) else 0.0
        norms = [
            jnp.sqrt(squares[np.array(at, int)].sum()) for at in (self._weights, self._moments)
        ]
        return jnp.isnan(squares).any() | jnp.any(jnp.stack([*norms, jnp.abs(loss)]) > limits)


def packed(limits: dict[str, float], collapsed: bool) -> Any:
    """A little low, so that the host sees every step that it might call a spike."""
    values = [-1.0 if collapsed else 0.99 * limits.get(name, math.inf) for name in _ORDER]
    with np.errstate(over="ignore"):
        return np.array(values, np.float32)
