"""The record that the hook keeps in the state, its serialization, and `health`, which reads it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from lastgood.flax import pytree
from lastgood.flax.leaves import Leaf, is_float, to_numpy
from lastgood.flax.pytree import PyTree

# The field that holds a record. Records are found by it, since `nnx.state` and a checkpoint keep
# a node's keys and not its type.
FIELD = "lastgood"
StateDict = dict[str, Any]


class HookRecord(NamedTuple):
    """What the hook has done so far. Every leaf is a finite scalar, so any sharding rule fits it.

    Attributes:
        skipped, applied: The counts of updates.
        gradient_norm: That of the last applied update, ahead of any clipping.
        bad_gradients: For each gradient, the count of its bad values at the last rejection. The
            count is negative if none of them was NaN.
    """

    skipped: jax.Array
    applied: jax.Array
    gradient_norm: jax.Array
    bad_gradients: Any


def new_record(params: PyTree) -> HookRecord:
    def zero() -> jax.Array:
        return jnp.zeros((), jnp.int32)

    gradients = {name: zero() for name, leaf in pytree.named(params) if is_float(leaf)}
    # `optax.tree_map_params` inits with no weights, and needs a prefix of the real state.
    return HookRecord(zero(), zero(), jnp.zeros((), jnp.float32), gradients or zero())


class RecordPositions(NamedTuple):
    """Where one record's leaves are among a state's. `prefix` begins the names of its siblings."""

    prefix: str
    skipped: int
    applied: int
    gradient_norm: int
    bad_gradients: dict[str, int]

    @property
    def counters(self) -> list[int]:
        return [self.skipped, self.applied, *self.bad_gradients.values()]


def find_records(names: Sequence[str]) -> list[RecordPositions]:
    """The records among leaves with these names."""
    found = []
    for name in names:
        if f".{name}".endswith(f".{FIELD}.skipped"):
            record = name.removesuffix("skipped")
            inner = {n.removeprefix(record): i for i, n in enumerate(names) if n.startswith(record)}
            gradients = {
                field.partition(".")[2]: position
                for field, position in inner.items()
                if field.startswith("bad_gradients.")
            }
            scalars = inner["skipped"], inner["applied"], inner["gradient_norm"]
            found.append(RecordPositions(record.removesuffix(f"{FIELD}."), *scalars, gradients))
    return found


class Health:
    """What `health` has found."""

    def __init__(self, skipped: Sequence[Leaf], bad_gradients: Sequence[tuple[str, Leaf]]) -> None:
        self._skipped = skipped
        self._bad_gradients = bad_gradients

    @property
    def skipped(self) -> Any:
        """The updates rejected so far: an int, or an array with a count for each member."""
        total = sum(self._skipped)
        return int(total) if isinstance(total, np.integer) else total

    @property
    def bad_gradients(self) -> tuple[str, ...]:
        """The names of the gradients that were bad at the last rejection, in any member."""
        return tuple(name for name, count in self._bad_gradients if np.any(count))

    def __repr__(self) -> str:
        return f"Health(skipped={self.skipped!r}, bad_gradients={self.bad_gradients!r})"


@jax.transfer_guard("allow")
def health(state: Any) -> Health:
    """Reads what the hook has recorded in a state.

    Args:
        state: Anything that holds a `TrainState` or the state of `skip_nonfinite`, such as an
            `nnx.Optimizer`. The counts of several hooks are added up.

    Returns:
        An object with `skipped` and `bad_gradients`. Under `jit`, only `skipped` can be read.

    Raises:
        ValueError: The state has no hook.

    Example:
        >>> import jax.numpy as jnp, optax
        >>> from lastgood.flax import TrainState, health
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.sgd(0.1))
        >>> health(state.apply_gradients(grads={"w": jnp.array([0.0, jnp.nan])}))
        Health(skipped=1, bad_gradients=('w',))
    """
    named = pytree.named(pytree.plain(state))
    records = find_records([name for name, _ in named])
    if not records:
        raise ValueError(
            f"`health` found no hook in this {type(state).__name__}. Build the state with "
            "lastgood.flax.TrainState, or wrap its optimizer in skip_nonfinite."
        )

    def read(position: int) -> Leaf:
        # Now, and as a copy, since the next step may donate the state.
        leaf = named[position][1]
        return leaf if isinstance(leaf, jax.core.Tracer) else to_numpy(leaf).copy()

    gradients = [
        (record.prefix + name if records[1:] else name, read(position))
        for record in records
        for name, position in record.bad_gradients.items()
    ]
    return Health([read(record.skipped) for record in records], gradients)


def register_serialization(kind: type, fields_from: Callable[[StateDict], StateDict]) -> None:
    """`fields_from` turns a state dict with no record into one for the other fields of `kind`."""

    def load(target: Any, stored: StateDict) -> Any:
        if FIELD not in stored:
            stored = {**fields_from(stored), FIELD: _save(target)[FIELD]}
        fields = data_fields(target)
        unknown = sorted(stored.keys() - fields.keys())
        if unknown:
            raise ValueError(f"The state dict has {unknown}, and {kind.__name__} has not.")
        return dataclasses.replace(target, **serialization.from_state_dict(fields, stored))

    serialization.register_serialization_state(kind, _save, load, override=True)


def _save(state: Any) -> StateDict:
    return serialization.to_state_dict(data_fields(state))


def data_fields(state: Any) -> dict[str, Any]:
    """The fields of a Flax dataclass that are not static."""
    fields = (f for f in dataclasses.fields(state) if f.metadata.get("pytree_node", True))
    return {field.name: getattr(state, field.name) for field in fields}
