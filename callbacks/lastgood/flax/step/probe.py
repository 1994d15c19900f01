"""Runs a JAX step again for its loss, with other weights or on another batch."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from lastgood.flax import host_copy
from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks import kernels
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import Leaf, to_numpy
from lastgood.flax.pytree import PyTree
from lastgood.flax.state import Snapshot
from lastgood.flax.step.attempt import JaxAttempt


def with_batch(fn: Callable[..., Leaf], batch: JaxBatch) -> Callable[..., Leaf]:
    """`fn`, compiled, with the batch as its first argument. Only its JAX arrays are traced."""
    leaves, structure = jax.tree.flatten(batch.get())
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    @jax.jit
    def compiled(arrays: dict[int, Leaf], *args: PyTree) -> Leaf:
        return fn(structure.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(leaves)), *args)

    return partial(compiled, arrays)


class JaxProbe:
    """The `StepProbe` for JAX. `leaves` are the state to run on, and are never donated."""

    def __init__(
        self, attempt: JaxAttempt, layout: StateLayout, leaves: list[Leaf], loss: float
    ) -> None:
        self.loss = loss
        self.batch = attempt.batch
        self._attempt = attempt
        self._layout = layout
        self._leaves = leaves
        self._slope: Callable[..., jax.Array] | None = None

    def loss_of(self, snapshot: Snapshot, share: float = 0.0) -> float:
        return self._run(self._between(self._weights_of(snapshot), share, {}), self.batch)

    def slope_at(self, snapshot: Snapshot, share: float) -> float | None:
        def loss_at(batch: PyTree, share: Leaf, old: list[Leaf], live: dict[int, Leaf]) -> Leaf:
            leaves = self._between(old, share, live)
            return jnp.mean(self._attempt.run_again(leaves, batch)[1])

        self._slope = self._slope or with_batch(jax.grad(loss_at, 1), self.batch)
        live = {i: leaf for i, leaf in enumerate(self._leaves) if isinstance(leaf, jax.Array)}
        try:
            return float(to_numpy(self._slope(share, self._weights_of(snapshot), live)))
        except Exception:
            return None  # not every step can be traced, or differentiated twice

    def keep(self) -> JaxBatch:
        values = self.batch.with_substitutes({}, copied=True)
        return JaxBatch(lambda: values)

    def loss_on(self, batch: JaxBatch) -> float:
        return self._run(self._leaves, batch)

    def _weights_of(self, snapshot: Snapshot) -> list[Leaf]:
        layout, copies = snapshot
        old = dict(zip(layout.names, copies, strict=True))
        names = (self._layout.names[i] for i in self._attempt.roles.weights)
        return [host_copy.from_host(old[name]) for name in names]

    def _between(self, old: list[Leaf], share: Leaf, live: dict[int, Leaf]) -> list[Leaf]:
        """The state, with its weights that share of the way from `old`. `live` replaces leaves."""
        leaves = [live.get(i, leaf) for i, leaf in enumerate(self._leaves)]
        for at, i in enumerate(self._attempt.roles.weights):
            now = leaves[i]
            leaves[i] = (old[at] + share * (now - old[at])).astype(now.dtype)
        return leaves

    def _run(self, leaves: list[Leaf], batch: JaxBatch) -> float:
        leaves = kernels.copy_at_risk(leaves, donated=True)
        _, loss = self._attempt.run_again(leaves, batch.with_substitutes({}, copied=True))
        return float(to_numpy(loss).astype(float).mean())
