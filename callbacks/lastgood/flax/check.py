"""The check of a step: its NaNs and norms, and the bad gradients that an optimizer has hidden."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lastgood.core.incident import BadTensor
from lastgood.core.stats import GRADIENT_NORM, LOSS, OPTIMIZER_STATE_NORM, WEIGHT_NORM, WeightNorm
from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.flax import pytree
from lastgood.flax.hook.record import find_records
from lastgood.flax.leaves import (
    Leaf,
    is_deleted,
    is_float,
    is_global,
    local_suspects,
    on_device,
    pick,
    require_untraced,
    shape_of,
    sharding_of,
    sum_of_squares,
    to_numpy,
    widened,
)
from lastgood.flax.pytree import PyTree
from lastgood.flax.roles import LossScale
from lastgood.runtime.verdict import StepPlan

Squares = jax.Array | np.ndarray  # what `sums_of_squares` gives
Signs = dict[int, jax.Array]  # those of the allowed infinities, by the position of their leaf

# The order of `stats_on_device`.
_ON_DEVICE = (WEIGHT_NORM, OPTIMIZER_STATE_NORM, GRADIENT_NORM, LOSS)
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
    """Where the hook, `apply_if_finite` and `zero_nans` record the gradients that they hide.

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

    def counts(self, old: Sequence[Leaf], new: Sequence[Leaf]) -> list[tuple[Leaf, Leaf]]:
        """Pairs of which one has risen if a gradient was hidden on the way from `old` to `new`."""
        return [(old[i], new[i]) for i in self._totals] + [(False, new[i]) for i in self.zeroed]

    def all_skipped(self, old: Sequence[Leaf], new: Sequence[Leaf]) -> bool:
        """Whether every hook, in every member, has either skipped all its updates or made none."""
        counts = [
            [to_numpy(new[i]) > to_numpy(old[i]) for i in (hook.skipped, hook.applied)]
            for hook in self.hooks
        ]
        any_applied = any(applied.any() for _, applied in counts)
        return not any_applied and any(skipped.all() for skipped, _ in counts)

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


class DeviceCheck(NamedTuple):
    """The check of one step, as the device makes it.

    Attributes:
        collapsed: For each loss scale, whether it has overflowed with no room left to fall.
        found: The `sums_of_squares`, and then 1 if an optimizer has hidden a bad gradient, or 0.
    """

    collapsed: list[Leaf]
    found: jax.Array | np.ndarray

    @property
    def squares(self) -> Squares:
        return self.found[:-1]

    @property
    def skipped(self) -> Leaf:
        return self.found[-1] > 0


class Reading(NamedTuple):
    """The check of one step, on the host.

    Attributes:
        flagged: A value on some process is not finite.
        bad_loss, bad_leaves: Those on this process.
        skips: The updates that an optimizer has left out.
        overflowed: It has left one out for a loss scaler's overflow, which is no fault.
    """

    squares: Squares
    flagged: bool = False
    bad_loss: tuple[BadTensor, ...] = ()
    bad_leaves: tuple[BadTensor, ...] = ()
    skips: SkippedUpdates | None = None
    scale_collapsed: bool = False
    overflowed: bool = False


class StateLayout:
    """A state's structure, and its leaves' names and shapes.

    Attributes:
        records: Where its optimizers record the bad gradients that they hide.
        checked: The positions of the leaves that are checked.
        marker: The position of the largest of them, by whose array a state is known again.
    """

    def __init__(self, tree: PyTree, checker: FiniteChecker) -> None:
        found = pytree.named(tree)
        self.structure = jax.tree.structure(tree)
        self.names = [name for name, _ in found]
        self.shapes = [shape_of(leaf) for _, leaf in found]
        self.records = UpdateRecords(self.names, checker.ignores)
        self.has_several_optimizers = pytree.has_several_optimizers(tree)
        self._checker = checker
        self.plan_check([leaf for _, leaf in found])

    def plan_check(self, leaves: Sequence[Leaf]) -> None:
        """Picks the leaves to check. A step may turn a Python 0 into a float array."""
        numbers = (i for i, leaf in enumerate(leaves) if is_float(leaf) or type(leaf) is int)
        self.checked = [i for i in numbers if not self._checker.ignores(self.names[i])]
        self.marker = max(self.checked, key=lambda i: math.prod(self.shapes[i]), default=None)
        self._signs: tuple[object, Signs] | None = None

    def allowed_signs(self, leaves: Sequence[Leaf]) -> Signs:
        """Of each checked leaf that has allowed infinities, on that leaf's devices."""
        checker = self._checker
        if self._signs is None or self._signs[0] is not checker.allowed_infinities:
            found = (
                (checker.allowed_signs(self.names[i], self.shapes[i]), i) for i in self.checked
            )
            placed = {
                i: jax.device_put(s, sharding_of(leaves[i])) for s, i in found if s is not None
            }
            self._signs = checker.allowed_infinities, placed
        return self._signs[1]

    def squares(self, leaves: Sequence[Leaf]) -> Squares:
        """`sums_of_squares` of the checked leaves."""
        return sums_of_squares(*self._chosen(leaves, self.checked, self.allowed_signs(leaves)))

    def check(
        self,
        old: Sequence[Leaf],
        new: Sequence[Leaf],
        loss: Leaf,
        scales: Sequence[LossScale],
        positions: list[int],
        signs: Signs | None = None,
    ) -> DeviceCheck:
        """Starts the check of a step from `old` to `new`, and does not wait for it.

        Args:
            positions: The leaves to read: the `checked` ones, or those that no hook has checked.
            signs: The `allowed_signs`, which must be given under a trace.
        """
        collapsed = [scale.collapsed(old, new) for scale in scales] if scales else []
        chosen = self._chosen(new, positions, self.allowed_signs(new) if signs is None else signs)
        counts = self.records.counts(old, new)
        try:
            return DeviceCheck(collapsed, _check(*chosen, loss, counts))
        except ValueError:  # they are on different devices
            parts = sums_of_squares(*chosen, loss), _check([], {}, None, counts)
            return DeviceCheck(collapsed, np.concatenate(parts))

    def read(
        self,
        check: DeviceCheck,
        old: Sequence[Leaf],
        new: Sequence[Leaf],
        loss: Leaf,
        scales: Sequence[LossScale],
    ) -> Reading:
        """Waits once for that check. Only if it has found something is more read."""
        require_untraced([check.found])
        if check.collapsed:
            check = jax.device_get(check)
        found = np.asarray(check.found)
        squares = found[:-1]
        *sums, skipped = found.tolist()
        skips = self.records.read(old, new) if skipped else None
        overflowed = bool(skips) and any(np.any(scale.overflowed(old, new)) for scale in scales)
        collapsed = any(map(np.any, check.collapsed))
        reading = Reading(
            squares, False, (), (), None if overflowed else skips, collapsed, overflowed
        )
        if not math.isnan(sum(sums)):
            return reading
        loss_is_bad = loss is not None and np.isnan(squares[-1])
        is_whole = len(sums) == len(self.checked) + (loss is not None)
        return reading._replace(
            flagged=True,
            bad_loss=self._checker.find_bad(local_suspects("loss", loss) if loss_is_bad else []),
            bad_leaves=self._checker.find_bad(self.suspects(new, squares if is_whole else None)),
        )

    def suspects(self, leaves: Sequence[Leaf], squares: Squares | None = None) -> list[Suspect]:
        flags = np.isnan(np.asarray(self.squares(leaves) if squares is None else squares))
        flagged = (i for i, flag in zip(self.checked, flags, strict=False) if flag)
        return [part for i in flagged for part in local_suspects(self.names[i], leaves[i])]

    def _chosen(
        self, leaves: Sequence[Leaf], positions: list[int], signs: Signs
    ) -> tuple[list[Leaf], Signs]:
        """The leaves at these positions, and the signs by their places among those."""
        chosen = pick(leaves, positions)
        if int in map(type, chosen):
            chosen = [0.0 if type(leaf) is int else leaf for leaf in chosen]
        return chosen, signs and {at: signs[i] for at, i in enumerate(positions) if i in signs}

    def arrange(self, other: "StateLayout", leaves: list[Leaf], rest: list[Leaf]) -> list[Leaf]:
        """The `leaves` of another layout in this one's order, with `rest`'s for those it lacks."""
        if other is self:
            return leaves
        by_name = dict(zip(other.names, leaves, strict=True))
        return [*map(by_name.get, self.names, rest)]

    def find_difference(self, other: "StateLayout") -> str | None:
        return self.find_mismatch(other) or other.find_mismatch(self)

    def find_mismatch(self, other: "StateLayout") -> str | None:
        """The first way in which `other` lacks one of these leaves, or changes its shape."""
        theirs = dict(zip(other.names, other.shapes, strict=True))
        for name, shape in zip(self.names, self.shapes, strict=True):
            if name not in theirs:
                return f"it has no leaf {name}"
            if theirs[name] != shape:
                return f"{name} has shape {theirs[name]}, not {shape}"
        return None


def sums_of_squares(
    leaves: Sequence[Leaf], allowed_signs: Signs | None = None, loss: Leaf = None
) -> Squares:
    """Each leaf's sum of squares, and then the loss's mean if there is one.

    An entry is NaN if the leaf holds NaN, or an infinity that its `allowed_signs` lack.
    """
    if not leaves and loss is None:
        return np.zeros(0, np.float32)
    signs = allowed_signs or {}
    try:
        return _squares(leaves, signs, loss)
    except ValueError:
        # One call cannot take arrays that are pinned to different sets of devices.
        apart = [_squares([leaf], {0: signs.get(i)}, None) for i, leaf in enumerate(leaves)]
        return np.concatenate(apart + ([] if loss is None else [_squares([], {}, loss)]))


@jax.jit
def _squares(leaves: Sequence[Leaf], allowed_signs: dict[int, Leaf], loss: Leaf) -> jax.Array:
    return jnp.stack(_each_square(leaves, allowed_signs, loss))


@jax.jit
def _check(
    leaves: Sequence[Leaf], allowed_signs: Signs, loss: Leaf, counts: list[tuple[Leaf, Leaf]]
) -> jax.Array:
    """As in `DeviceCheck.found`."""
    skipped = jnp.array([jnp.any(on_device(new) > on_device(old)) for old, new in counts]).any()
    return jnp.stack([*_each_square(leaves, allowed_signs, loss), skipped.astype(jnp.float32)])


def _each_square(leaves: Sequence[Leaf], allowed_signs: Signs, loss: Leaf) -> list[jax.Array]:
    found = []
    for position, leaf in enumerate(map(widened, leaves)):
        if (signs := allowed_signs.get(position)) is not None:
            is_allowed = jnp.isinf(leaf) & (jnp.sign(leaf) == on_device(signs).astype(leaf.dtype))
            leaf = jnp.where(is_allowed, 0, leaf)
        found.append(sum_of_squares(leaf))
    if loss is not None:
        loss = widened(loss)
        mean = jnp.where(jnp.isfinite(loss).all(), jnp.nan_to_num(loss.real.mean()), jnp.nan)
        found.append(mean.astype(jnp.float32))
    return found


def suspects_in(tree: PyTree) -> list[Suspect]:
    """The leaves of any tree that hold NaN or Inf, such as what a user is about to save."""
    found = [(n, leaf) for n, leaf in pytree.named(tree) if is_float(leaf) and not is_deleted(leaf)]
    # One process may be saving alone, so a global array is checked by its local shards.
    arrays = [[s.data for s in a.addressable_shards] if is_global(a) else [a] for _, a in found]
    each = iter(np.isnan(np.asarray(sums_of_squares([array for own in arrays for array in own]))))
    flags = [max([next(each) for _ in own], default=False) for own in arrays]
    return [
        s for entry, flag in zip(found, flags, strict=True) if flag for s in local_suspects(*entry)
    ]


class StatsReader:
    """Derives a step's statistics from its squares.

    The hook records the gradients' norm. Without it, a huge gradient shows only in the weights or
    in the optimizer's state, which is any other leaf with a weight's shape.

    Args:
        positions: Those of the leaves whose squares it is given.
    """

    def __init__(self, layout: StateLayout, weights: Sequence[int], positions: list[int]) -> None:
        self.checked = positions
        self._layout = layout
        self.weight_positions = list(weights)
        weight_set = set(weights)
        weight_shapes = {layout.shapes[i] for i in weights} - {()}
        norms = {hook.gradient_norm for hook in layout.records.hooks}
        replicas = max((math.prod(layout.shapes[i]) for i in norms), default=1)
        checked = list(enumerate(positions))
        has_weights = weight_set.intersection(layout.checked).issubset(positions)
        self._weights = [at for at, i in checked if i in weight_set and has_weights]
        gradients = [at for at, i in checked if i in norms]
        moments = [
            at for at, i in checked if i not in weight_set and layout.shapes[i] in weight_shapes
        ]
        self._first_moments = _first_moments([layout.names[i] for i in positions], self._weights)
        # Each statistic's entries among the squares, and the divisor of their sum.
        self._groups = {
            WEIGHT_NORM: (self._weights, 1),
            OPTIMIZER_STATE_NORM: ([] if gradients else moments, 1),
            GRADIENT_NORM: (gradients, replicas),
        }

    def stats(self, squares: Squares) -> dict[str, float]:
        values = squares.tolist()
        stats = {
            name: math.sqrt(sum(map(values.__getitem__, group)) / count)
            for name, (group, count) in self._groups.items()
            if group
        }
        if len(values) > len(self.checked):
            stats[LOSS] = values[-1]
        return stats

    def stats_on_device(self, squares: jax.Array) -> jax.Array:
        """Their magnitudes as a vector, with 0 for one that is unknown."""
        groups = self._groups.values()
        norms = [jnp.sqrt(squares[np.array(group, int)].sum() / count) for group, count in groups]
        loss = squares[-1] if len(squares) > len(self.checked) else 0.0
        return jnp.stack([*norms, jnp.abs(loss)])

    def weight_norms(self, squares: Squares) -> list[WeightNorm]:
        layout = self._layout
        values = squares.tolist()
        # A step returns no gradients, but their running mean shows as well where they reach.
        moments = {at: math.sqrt(values[own]) for at, own in self._first_moments.items()}
        positions = ((at, self.checked[at]) for at in self._weights)
        return [
            WeightNorm(
                layout.names[i], len(layout.shapes[i]), math.sqrt(values[at]), moments.get(at)
            )
            for at, i in positions
        ]


def _first_moments(names: Sequence[str], weights: Sequence[int]) -> dict[int, int]:
    """For each of the weights among `names`, the place of Optax's `mu` or `trace` for it."""
    by_ending = {}
    for at, name in enumerate(names):
        if found := re.search(r"\.(?:mu|trace)(\..+)", name):
            by_ending[found[1]] = at
    moments = {}
    for at in weights:
        name = f".{names[at]}"
        endings = (name[dot.start() :] for dot in re.finditer(r"\.", name))
        if ending := next(filter(by_ending.__contains__, endings), None):
            moments[at] = by_ending[ending]
    return moments


def limits_of(plan: StepPlan) -> ArrayLike:
    """The plan's spike limits as a vector, a little low so that rounding hides no spike."""
    limits = [0.99 * plan.spike_limits.get(name, math.inf) for name in _ON_DEVICE]
    with np.errstate(over="ignore"):
        return np.array([-1.0] * len(limits) if plan.collapsed else limits, np.float32)


@partial(jax.jit, static_argnums=0)
def looks_bad(reader: StatsReader, check: DeviceCheck, limits: ArrayLike) -> jax.Array:
    """A first verdict on the device, for a compiled loop and for a step whose verdict is late.

    It flags every step that the host might reject. The host then judges that in the usual way.
    """
    squares = jnp.asarray(check.squares)
    flags = [
        jnp.isnan(squares),
        reader.stats_on_device(squares) > limits,
        check.collapsed,
        check.skipped,
    ]
    return jnp.array([jnp.any(flag) for flag in jax.tree.leaves(flags)]).any()
