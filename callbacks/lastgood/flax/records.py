"""Reads what the hook, `apply_if_finite` and `zero_nans` record of the gradients that they hide."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lastgood.flax.hook.record import find_records
from lastgood.flax.leaves import Leaf, to_numpy

_TOTAL_NOTFINITE = re.compile(r"(.*\.|)total_notfinite")
_FOUND_NAN = re.compile(r"(?:.*\.|)found_nan(?:\.(.*)|)")


class SkippedUpdates(NamedTuple):
    """The bad updates of one call. Each array has an entry for each member or replica.

    Attributes:
        skipped: The updates that were left out.
        applied: Those that were made, as far as that is recorded.
        failed: An optimizer has made none of its updates.
        bad_gradients: By name, counted as in `HookRecord`.
        recorders: The names of what has found them, but for the hook.
    """

    skipped: np.ndarray
    applied: np.ndarray
    failed: np.ndarray
    bad_gradients: dict[str, int]
    recorders: tuple[str, ...]


class UpdateRecords:
    """Where those records are among a state's leaves.

    Attributes:
        hooks: The hook's records.
        zeroed: For each flag of `zero_nans`, its gradient's name.
    """

    def __init__(self, names: Sequence[str], ignores: Callable[[str], bool]) -> None:
        self.hooks = find_records(names)
        self.zeroed: dict[int, str] = {}
        self._if_finite: list[tuple[int, int]] = []  # the total, and the count in a row
        for position, name in enumerate(names):
            total = _TOTAL_NOTFINITE.fullmatch(name)
            flag = _FOUND_NAN.fullmatch(name)
            if total and f"{total[1]}notfinite_count" in names and not ignores(name):
                self._if_finite.append((position, names.index(f"{total[1]}notfinite_count")))
            elif flag and not ignores(name):
                self.zeroed[position] = flag[1] or "state"
        self._totals = [hook.skipped for hook in self.hooks] + [i for i, _ in self._if_finite]

    def __bool__(self) -> bool:
        return bool(self._totals or self.zeroed)

    @property
    def evidence(self) -> list[int]:
        """The leaves that a bad gradient changes."""
        return [*self._totals, *self.zeroed]

    @property
    def compared(self) -> list[int]:
        """The leaves whose old values are needed after a step."""
        return [*self._totals, *(hook.applied for hook in self.hooks)]

    def any_skipped(self, old: Sequence[Leaf], new: Sequence[Leaf]) -> jax.Array:
        """On the device: whether a gradient was hidden on the way from `old` to `new`."""
        totals = [(old[i], new[i]) for i in self._totals]
        flag: jax.Array = _any_skipped(totals, [new[i] for i in self.zeroed])
        return flag

    def read(self, old: Sequence[Leaf], new: Sequence[Leaf]) -> SkippedUpdates | None:
        def rise(position: int) -> np.ndarray:
            return np.maximum(to_numpy(new[position]) - to_numpy(old[position]), 0)

        count = applied = np.zeros((), int)
        failed = np.zeros((), bool)
        bad_gradients = {}
        recorders = []
        for hook in self.hooks:
            skipped = rise(hook.skipped)
            count = np.maximum(count, skipped)
            applied = np.maximum(applied, rise(hook.applied))
            failed = failed | ((skipped > 0) & (rise(hook.applied) == 0))
            for name, position in hook.bad_gradients.items() if skipped.any() else ():
                counts = to_numpy(new[position])[skipped > 0]
                if counts.any():
                    bad_gradients[hook.prefix + name] = int(max(counts, key=abs))
        for total, in_a_row in self._if_finite:
            skipped = rise(total)
            count = np.maximum(count, skipped)
            failed = failed | ((skipped > 0) & (to_numpy(new[in_a_row]) >= skipped))
            recorders += ["apply_if_finite"] * bool(skipped.any())
        for position, name in self.zeroed.items():
            found = to_numpy(new[position])
            if found.any():
                count = np.maximum(count, found)
                failed = failed | found
                bad_gradients[name] = 1
                recorders.append("zero_nans")
        if not count.any():
            return None
        return SkippedUpdates(
            count, applied, failed, bad_gradients, tuple(dict.fromkeys(recorders))
        )

    def count_updates(self, old: Sequence[Leaf], new: Sequence[Leaf]) -> int:
        """The most updates that one hook has seen on the way from `old` to `new`."""
        counts = (
            sum(to_numpy(new[i]) - to_numpy(old[i]) for i in (hook.skipped, hook.applied))
            for hook in self.hooks
        )
        return int(max(map(np.max, counts), default=0))

    def member_shape(self, leaves: Sequence[Leaf]) -> tuple[int, ...]:
        """The leading axes of a sweep's state. Replicas are no members: their records are equal."""
        for position in (*self.evidence, *(hook.gradient_norm for hook in self.hooks)):
            values = to_numpy(leaves[position])
            if len(np.unique(values)) > 1:
                return values.shape
        return ()


@jax.jit
def _any_skipped(totals: list[tuple[jax.Array, jax.Array]], flags: list[jax.Array]) -> jax.Array:
    return jnp.array([*(jnp.any(new > old) for old, new in totals), *map(jnp.any, flags)]).any()
