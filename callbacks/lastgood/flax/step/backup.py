"""Ways to keep the old state through a step that may donate it."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from lastgood.flax.checks import kernels, on_host
from lastgood.flax.host_copy import from_host, to_host
from lastgood.flax.leaves import Leaf, any_deleted
from lastgood.flax.roles import LeafRoles
from lastgood.flax.step.call import Call, CallInputs
from lastgood.flax.step.step_guard import JaxStepGuard

# Donation shows only in what a call deletes. The first call may get NumPy arrays or other
# dtypes, which cannot be donated, so it takes a few to be sure.
_PROBES = 3
_MAX_REPLAYED = 50  # steps between copies on the host

# Makes a recorded call again on other leaves, and gives the new ones.
Redo = Callable[[CallInputs, list[Leaf]], list[Leaf]]


class DeviceCopy:
    """The default backup: if a step donates its state, a copy on the device."""

    def __init__(self, guard: JaxStepGuard) -> None:
        self._guard = guard
        self._state = guard.state
        self._probes = 0
        self._donates = False
        self._pins: list[memoryview] | None = None

    def before_step(self, given: list[Leaf], lr_scale: float) -> list[Leaf]:
        """Makes the live leaves outlast the step. Returns those whose memory is worth reusing."""
        state = self._state
        pinnable = state.layout.host_check and np.ndarray not in map(type, given)
        self._pins = on_host.pin(given) if pinnable else None
        if self._pins:
            return []
        self._probes += 1
        spare = self._guard.spare_buffers
        self._guard.spare_buffers = []
        state.leaves = kernels.copy_at_risk(given, self._donates or self._probes <= _PROBES, spare)
        # On a CPU, the faults of fresh pages cost twice what the copy itself does.
        return state.leaves if self._donates and jax.default_backend() == "cpu" else []

    def after_step(self, given: list[Leaf]) -> None:
        if not (self._pins or self._donates):
            self._donates = any_deleted(given)
        self._pins = None

    def scale_update(self, call: Call, leaf_roles: LeafRoles) -> list[Leaf]:
        """The call's new leaves, with the weights moved only as far as its plan allows."""
        state = self._state
        layout = call.outputs.layout
        if call.plan.lr_scale == 1 or not leaf_roles.weights or not state.intact:
            return call.outputs.leaves
        old = state.leaves
        weights = leaf_roles.weights
        if layout is not state.layout:
            by_name = dict(zip(state.layout.names, old, strict=True))
            old = [by_name.get(name) for name in layout.names]
            weights = [layout.names.index(state.layout.names[i]) for i in weights]
        return kernels.scale_update(old, call.outputs.leaves, weights, call.plan.lr_scale)

    def recovery(
        self, inputs: CallInputs, new: list[Leaf], others: object, roles: LeafRoles, redo: Redo
    ) -> Callable[[], None] | None:
        """A function that brings back the state before a call, if the live leaves may not be it.

        `new` are the leaves that the call gave, if it returned, and `others` its other results.
        """
        return None


class HostReplay(DeviceCopy):
    """The backup for `low_memory`: a copy on the host, and the batches of the steps since.

    A bad step is undone by making those steps again. A state that is not the last step's own
    result, as after a skip, a change by the user or a step of another function, is copied anew.
    So is every state while the step size is backed off.
    """

    def __init__(self, guard: JaxStepGuard) -> None:
        super().__init__(guard)
        self._host_copy: list[object] = []
        self._calls_since: list[CallInputs] = []
        self._last_result: list[Leaf] = []
        self._unscaled: list[Leaf] = []  # the running call's own leaves, ahead of any back-off

    def before_step(self, given: list[Leaf], lr_scale: float) -> list[Leaf]:
        self._unscaled = []
        if self._probes >= _PROBES and not self._donates:
            self._drop_copy()
            super().before_step(given, lr_scale)
            return []
        last = self._last_result
        follows = len(last) == len(given) and all(a is b for a, b in zip(last, given, strict=True))
        if not follows or len(self._calls_since) >= _MAX_REPLAYED or lr_scale != 1:
            self._drop_copy()  # first, so that there are never two
            self._host_copy = [to_host(leaf) for leaf in given]
        self._probes += 1
        leaves = kernels.copy_at_risk(given, donated=False)
        self._state.leaves = kernels.copy_some(leaves, self._state.layout.records.compared)
        return []

    def scale_update(self, call: Call, leaf_roles: LeafRoles) -> list[Leaf]:
        state = self._state
        scale = call.plan.lr_scale
        self._unscaled = call.outputs.leaves
        if scale == 1 or state.intact or call.outputs.layout is not state.layout:
            return super().scale_update(call, leaf_roles)
        new = list(call.outputs.leaves)
        for i in leaf_roles.weights:
            (new[i],) = kernels.scale_update([from_host(self._host_copy[i])], [new[i]], [0], scale)
        return new

    def recovery(
        self, inputs: CallInputs, new: list[Leaf], others: object, roles: LeafRoles, redo: Redo
    ) -> Callable[[], None] | None:
        if not self._host_copy:
            return None
        earlier = list(self._calls_since)
        self._calls_since.append(inputs)
        self._last_result = new
        advancing = new and [new[i] for i in roles.advancing]
        return partial(self._recover, earlier, redo, [*new, *self._unscaled], (others, advancing))

    def _drop_copy(self) -> None:
        self._host_copy = []
        self._calls_since = []
        self._last_result = []

    def _recover(
        self, earlier: list[CallInputs], redo: Redo, spoilt: list[Leaf], still_needed: object
    ) -> None:
        """The device has no room for the bad state as well, so that goes first."""
        self._last_result = []
        needed = set(map(id, jax.tree.leaves((still_needed, self._state.leaves))))
        for leaf in spoilt:
            if isinstance(leaf, jax.Array) and id(leaf) not in needed:
                leaf.delete()
        leaves = [from_host(copy) for copy in self._host_copy]
        for inputs in earlier:
            leaves = redo(inputs, leaves)
        self._state.leaves = leaves
