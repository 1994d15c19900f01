"""Flax's `TrainState`, with the hook in `apply_gradients`."""

from typing import Any, Self

import jax
from flax import struct
from flax.training import train_state
from flax.training.dynamic_scale import DynamicScale

from lastgood.flax import pytree
from lastgood.flax.hook.record import HookRecord, data_fields, new_record, register_serialization
from lastgood.flax.hook.update import (
    AxisName,
    changed_leaves,
    check_update,
    keep_old_if,
    updated_record,
)
from lastgood.flax.leaves import is_float
from lastgood.flax.roles import can_fall


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, which skips an update if it or its gradients hold NaN or Inf.

    It is pure, so it works under any JAX transformation and needs no `Guard`. Create it and
    subclass it as you would Flax's.

    Attributes:
        lastgood: The hook's record. Read it with `health`.
        lastgood_axis_name: As `axis_name` in `skip_nonfinite`.

    Example:
        >>> import jax.numpy as jnp, optax
        >>> from lastgood.flax import TrainState
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.sgd(0.5))
        >>> state.apply_gradients(grads={"w": jnp.ones(2)}).params["w"].tolist()
        [0.5, 0.5]
    """

    lastgood: HookRecord = struct.field(default=None, kw_only=True)
    lastgood_axis_name: AxisName = struct.field(pytree_node=False, default=None, kw_only=True)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_serialization(cls, dict)

    def __post_init__(self) -> None:
        # With no weights it is a tree of specs, such as `in_axes`.
        if self.lastgood is None and any(map(is_float, jax.tree.leaves(self.params))):
            object.__setattr__(self, "lastgood", new_record(self.params))

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
        """The state after the update. After a bad one it is the old state, `kwargs` included.

        Only random keys and a `DynamicScale` take their new values in any case.

        Args:
            grads: The gradients, in the shape of `params`.
            **kwargs: New values for other fields, such as `batch_stats`.

        Example:
            >>> state.apply_gradients(grads={"w": jnp.array([1.0, jnp.nan])}).params["w"].tolist()
            [1.0, 1.0]
        """
        record = self.lastgood or new_record(self.params)
        new: Self = super().apply_gradients(grads=grads, **kwargs)
        old_update = self.params, self.opt_state
        new_update = new.params, new.opt_state
        new_fields = {
            name: value
            for name, value in data_fields(new).items()
            if name in ("step", *kwargs) and not isinstance(value, DynamicScale)
        }
        old_fields = {name: getattr(self, name) for name in new_fields}
        groups = changed_leaves(old_update, new_update), changed_leaves(old_fields, new_fields)
        found = check_update(record, grads, groups, self.lastgood_axis_name)

        bad_update, bad_fields = found.bad_results
        bad = found.has_bad_gradient | bad_update | bad_fields
        skipped = bad
        for scale in pytree.nodes(self, DynamicScale):
            # A scaler overflows on purpose. As in Flax's recipe, only the update is left out.
            room = can_fall(scale.scale, scale.minimum_scale)
            skipped &= ~(found.has_bad_gradient & room & ~bad_fields)
        params, opt_state = keep_old_if(bad, old_update, new_update)
        return new.replace(
            params=params,
            opt_state=opt_state,
            lastgood=updated_record(record, found, skipped, ~bad),
            **keep_old_if(skipped, old_fields, new_fields),
        )


register_serialization(TrainState, dict)
