"""A wrapped step: the user's function runs untouched, and the host picks a state to keep."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
from flax import nnx

from lastgood.flax import pytree, roles
from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks import kernels
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import Leaf, shape_of
from lastgood.flax.pytree import PyTree
from lastgood.flax.roles import LeafRoles
from lastgood.flax.step.backup import DeviceCopy
from lastgood.flax.step.call import Call, CallInputs, CallOutputs
from lastgood.flax.step.losses import find_loss
from lastgood.flax.step.options import StepOptions
from lastgood.flax.step.signature import StepSignature, repack
from lastgood.flax.step.step_guard import JaxStepGuard, StepResult


class WrappedStep:
    """One function given to `Guard.wrap`. Each call is one attempt."""

    def __init__(
        self,
        fn: Callable[..., Any],
        signature: StepSignature,
        options: StepOptions,
        guard: JaxStepGuard,
        backup: DeviceCopy,
    ) -> None:
        self._fn = fn
        self._signature = signature
        self._options = options
        self._guard = guard
        self._state = guard.state
        self._backup = backup
        self._calls = 0
        self._roles = LeafRoles([], [], [])
        self._roles_layout: StateLayout | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guard = self._guard
        with ExitStack() as held_signals:
            call = self._call(args, kwargs, held_signals)
            inputs = call.inputs
            batch = inputs.batch
            new = self._backup.scale_update(call, self._roles)
            step = StepResult(
                call.outputs.layout,
                new,
                call.outputs.loss,
                JaxBatch(lambda: batch),
                partial(self._run_again, inputs),
                self._backup.recovery(call, new, self._roles, self._redo),
            )
            if guard.judge(step, self._roles):
                guard.spare_buffers = call.reusable
            else:
                self._restore_unguarded(call)
                if self._signature.has_nnx:
                    self._with_live_leaves(inputs.states)
            result = self._result(call)
            guard.checkpoint_boundary()
        return result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], held_signals: ExitStack) -> Call:
        """Calls the user's function. From when it returns, `held_signals` holds the signals."""
        guard = self._guard
        state = self._state
        signature = self._signature
        if not self._calls:
            signature.find_nnx_arguments(args, kwargs, state.restored_objects)
        inputs = signature.split(args, kwargs)
        plan = guard.begin(self._as_tree(inputs.states), first_call=not self._calls)
        given = state.leaves
        if state.layout is not self._roles_layout:
            self._roles = guard.find_roles(self._options, len(inputs.states) > 1)
            self._roles_layout = state.layout
            state.step_objects = pytree.nnx_objects(inputs.states) if signature.has_nnx else []
        if self._calls == 1:
            state.layout.plan_check(given)  # a Python 0 has become an array by now
        reusable = self._backup.before_step(given, plan.lr_scale)
        unguarded_before = _copy_of(inputs.unguarded)
        try:
            returned = self._fn(*args, **kwargs)
            held_signals.enter_context(guard.controller.hold_signals())
            self._backup.after_step(given)
            outputs = self._read_outputs(inputs.states, returned)
        except BaseException:
            if signature.has_nnx and state.intact:
                self._with_live_leaves(inputs.states)
            raise
        self._calls += 1
        return Call(inputs, outputs, plan, unguarded_before, reusable)

    def _read_outputs(self, states: list[PyTree], returned: Any) -> CallOutputs:
        results, positions = self._signature.find_returned_states(states, returned)
        after = [results[positions[i]] if i in positions else s for i, s in enumerate(states)]
        layout, leaves = self._flatten_new_state(after)
        others = [r for i, r in enumerate(results) if i not in positions.values()]
        loss = find_loss(self._options.loss, results, others)
        return CallOutputs(returned, results, positions, after, others, layout, leaves, loss)

    def _flatten_new_state(self, states: list[PyTree]) -> tuple[StateLayout, list[Leaf]]:
        """The new state may have more leaves than the old, as when a None has become an array."""
        old = self._state.layout
        tree = self._as_tree(states)
        leaves, structure = jax.tree.flatten(tree)
        if structure == old.structure and (self._calls or [*map(shape_of, leaves)] == old.shapes):
            return old, leaves
        layout = StateLayout(tree, self._guard.checker)
        problem = old.find_mismatch(layout)
        if problem:
            raise ValueError(
                f"What the step returns does not fit its state: {problem}. Say where the state is "
                "with `state_argnums=` and `state_outnums=`."
            )
        return layout, leaves

    def _result(self, call: Call) -> Any:
        """What the call returned, with the live leaves as its state."""
        outputs = call.outputs
        if self._state.leaves is outputs.leaves:
            return outputs.returned
        results = list(outputs.results)
        alone = len(results) == 1 and results[0] is outputs.returned
        states = self._with_live_leaves(outputs.states)
        for index, position in outputs.positions.items():
            results[position] = states[index]
        return results[0] if alone else repack(outputs.returned, results)

    def _as_tree(self, states: list[PyTree]) -> PyTree:
        joined = pytree.join(states)
        return pytree.plain(joined) if self._signature.has_nnx else joined

    def _with_live_leaves(self, states: list[PyTree]) -> list[PyTree]:
        """`states` with the live leaves in them. NNX objects are updated in place."""
        tree = self._state.tree()
        if self._signature.has_nnx:
            tree = pytree.fill(pytree.join(states), tree)
        return [tree] if len(states) == 1 else list(tree)

    def _run_again(
        self, inputs: CallInputs, leaves: list[Leaf], batch: PyTree
    ) -> tuple[list[Leaf], Leaf]:
        """Makes a call again on other leaves and another batch, with NNX objects cloned."""
        tree = self._state.layout.structure.unflatten(leaves)
        unguarded = inputs.unguarded
        if self._signature.has_nnx:
            values = _copy_of(unguarded)
            clones, unguarded = nnx.clone((pytree.join(inputs.states), unguarded))
            tree = pytree.fill(clones, tree)
            unguarded = unguarded and pytree.fill(unguarded, values)
        states = [tree] if len(inputs.states) == 1 else list(tree)
        changed = inputs._replace(states=states, unguarded=unguarded, batch=batch)
        args, kwargs = self._signature.join(changed)
        outputs = self._read_outputs(states, self._fn(*args, **kwargs))
        return outputs.leaves, outputs.loss

    def _redo(self, inputs: CallInputs, leaves: list[Leaf]) -> list[Leaf]:
        new, _ = self._run_again(inputs, leaves, inputs.batch)
        return new

    def _restore_unguarded(self, call: Call) -> None:
        """Puts the unguarded objects back, but for their random streams."""
        objects = call.inputs.unguarded
        if objects:
            leaves, structure = jax.tree.flatten(call.unguarded_before)
            new = jax.tree.leaves(pytree.plain(objects))
            for i in roles.find(call.unguarded_before, True, None, ()).advancing:
                leaves[i] = new[i]
            pytree.fill(objects, structure.unflatten(leaves))


def _copy_of(objects: list[PyTree]) -> PyTree:
    """The values of some NNX objects, safe from a step that donates them."""
    if not objects:
        return None
    leaves, structure = jax.tree.flatten(pytree.plain(objects))
    return structure.unflatten(kernels.copy_at_risk(leaves, donated=True))
