"""Derives a step's statistics from the check's sums of squares.

The hook records the gradients' norm. Without it, a huge gradient shows only in the optimizer's
state or in the weights.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lastgood.core.stats import GRADIENT_NORM, LOSS, OPTIMIZER_STATE_NORM, WEIGHT_NORM, WeightNorm
from lastgood.flax.checks.kernels import Squares
from lastgood.flax.checks.layout import StateLayout

# The order of `stats_on_device`.
ON_DEVICE = (WEIGHT_NORM, OPTIMIZER_STATE_NORM, GRADIENT_NORM, LOSS)


class StatsReader:
    """Sums the squares by role. Any other leaf with a weight's shape counts as optimizer state."""

    def __init__(self, layout: StateLayout, weights: Sequence[int]) -> None:
        self.checked = layout.checked
        self._layout = layout
        self.weight_positions = list(weights)
        weight_set = set(weights)
        weight_shapes = {layout.shapes[i] for i in weights} - {()}
        self._weights = [at for at, i in enumerate(layout.checked) if i in weight_set]
        norms = {hook.gradient_norm for hook in layout.records.hooks}
        self._gradients = [at for at, i in enumerate(layout.checked) if i in norms]
        self._replicas = max((math.prod(layout.shapes[i]) for i in norms), default=1)
        self._optimizer_state = [
            at
            for at, i in enumerate(layout.checked)
            if i not in weight_set and layout.shapes[i] in weight_shapes and not self._gradients
        ]

    def stats(self, squares: Squares) -> dict[str, float]:
        values = squares.tolist()
        stats = {}
        if self._weights:
            stats[WEIGHT_NORM] = math.sqrt(sum(map(values.__getitem__, self._weights)))
        if self._optimizer_state:
            total = sum(map(values.__getitem__, self._optimizer_state))
            stats[OPTIMIZER_STATE_NORM] = math.sqrt(total)
        if self._gradients:
            total = sum(map(values.__getitem__, self._gradients))
            stats[GRADIENT_NORM] = math.sqrt(total / self._replicas)
        if len(values) > len(self.checked):
            stats[LOSS] = values[-1]
        return stats

    def stats_on_device(self, squares: jax.Array) -> jax.Array:
        """Their magnitudes as a vector, with 0 for one that is unknown."""
        groups = (self._weights, 1), (self._optimizer_state, 1), (self._gradients, self._replicas)
        norms = [jnp.sqrt(squares[np.array(group, int)].sum() / count) for group, count in groups]
        loss = squares[-1] if len(squares) > len(self.checked) else 0.0
        return jnp.stack([*norms, jnp.abs(loss)])

    def weight_norms(self, squares: Squares) -> list[WeightNorm]:
        layout = self._layout
        values = squares.tolist()
        positions = ((at, self.checked[at]) for at in self._weights)
        return [
            WeightNorm(layout.names[i], len(layout.shapes[i]), math.sqrt(values[at]))
            for at, i in positions
        ]
