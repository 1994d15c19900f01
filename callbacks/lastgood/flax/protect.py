"""Makes the user's own savers refuse a corrupt state, and follow the run when it goes back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from lastgood.core.incident import BadTensor
from lastgood.flax import _compat, pytree
from lastgood.flax.checkpoint.abandoned import AbandonedSteps
from lastgood.flax.checks.layout import suspects_in
from lastgood.flax.leaves import as_suspect, is_global
from lastgood.flax.pytree import PyTree
from lastgood.flax.step.step_guard import JaxStepGuard
from lastgood.runtime.patching import Patches
from lastgood.runtime.user_saves import save_atomically

_NOT_STATE = ("step", "metrics", "custom_metadata", "save_kwargs")


def protect(saver: Any, guard: JaxStepGuard, note_own_save: Callable[[], None]) -> Any:
    """Wraps a function, or patches an object so that no other reference gets round the check."""
    if callable(saver):
        check = _SaveCheck(getattr(saver, "__self__", None), guard, note_own_save)

        @functools.wraps(saver)
        def protected(*args: Any, **kwargs: Any) -> Any:
            return check.save(saver, *args, **kwargs)

        return protected
    methods = _compat.save_methods(saver)
    if not methods:
        raise TypeError(f"`protect` takes an Orbax manager or a save function, not {saver!r}.")
    check = _SaveCheck(saver, guard, note_own_save)
    patches = Patches(lasting=True)
    for method in methods:
        patches.wrap(saver, method, check.save)
    if _compat.step_manager(saver):
        patches.wrap(saver, _compat.SHOULD_SAVE, check.should_save)
    return saver


class _SaveCheck:
    """What stands between the user and the ways in which one saver writes."""

    def __init__(
        self, saver: object, guard: JaxStepGuard, note_own_save: Callable[[], None]
    ) -> None:
        self._saver: Any = saver
        self._manager = _compat.step_manager(saver)
        self._guard = guard
        self._note_own_save = note_own_save
        self._abandoned = AbandonedSteps(guard.run, guard.comm)
        self._saving = False  # Orbax's ways to save call each other

    def save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A refusal gives what Orbax gives when it does not save: False, or None for a response."""
        given = inspect.signature(save).bind(*args, **kwargs).arguments if self._manager else {}
        if self._saving or (self._manager and "step" not in given):
            return save(*args, **kwargs)
        name = getattr(save, "__name__", "the saver")
        refusal = None if name.endswith("_async") else False
        if not self._manager:
            if self._refuses([*args, *kwargs.values()], f"the checkpoint from {name}"):
                return refusal
            return self._abandoned.save_to_path(save, self._atomic(save), args, kwargs)
        if not self._admits_step(self._manager, given):
            return refusal
        self._saving = True
        try:
            return save(*args, **kwargs)
        finally:
            self._saving = False

    def should_save(self, should_save: Callable[[int], bool], step: int) -> bool:
        if self._manager:
            self._abandoned.clear_from(self._manager, step)
        return should_save(step)

    def _atomic(self, save: Callable[..., Any]) -> Callable[..., Any]:
        """Flax's own saver is atomic as it is, and Orbax's processes must all be given one path."""
        guard = self._guard
        is_async = getattr(save, "__name__", "").endswith("_async")
        if is_async or _compat.is_legacy_save(save) or guard.comm.world_size > 1:
            return save

        def state_bytes() -> int:
            return guard.state.nbytes() if guard.state.intact else 0

        return lambda *args, **kwargs: save_atomically(
            save, args, kwargs, guard.comm, together=False, state_bytes=state_bytes
        )

    def _admits_step(self, manager: ocp.CheckpointManager, given: dict[str, Any]) -> bool:
        step = given["step"]
        self._abandoned.clear_from(manager, step)
        overwrite = given.get("overwrite")
        repeated = not overwrite and step in manager.all_steps()
        if not (repeated or overwrite or given.get("force") or self._saver.should_save(step)):
            return False  # asked again, a policy that goes by the clock might say yes
        refused = self._refuses(
            [value for name, value in given.items() if name not in _NOT_STATE],
            f"checkpoint {step} in {manager.directory}",
            collective=_compat.is_collective(manager),
            otherwise_bad=lambda: _unrankable(manager, given.get("metrics")),
        )
        # A skip holds the step counter back, and then this state is saved already.
        return not (refused or (repeated and self._abandoned.has_skipped))

    def _refuses(
        self,
        values: list[object],
        target: str,
        collective: bool = False,
        otherwise_bad: Callable[[], tuple[BadTensor, ...]] = tuple,
    ) -> bool:
        trees = [pytree.plain(_content(value)) for value in values]
        run = self._guard.run
        self._guard.skips.journal_in(trees)
        sharded = any(
            is_global(leaf) and not leaf.is_fully_replicated for leaf in jax.tree.leaves(trees)
        )
        together = collective or (sharded and run.gate.all_ranks_come())
        suspects = [suspect for tree in trees for suspect in suspects_in(tree)]
        if not run.gate.allows(suspects, target, together, otherwise_bad=otherwise_bad):
            return True
        self._note_own_save()
        return False


def _content(value: Any) -> PyTree:
    """The pytree inside Orbax's `args`, which are not pytrees themselves."""
    if isinstance(value, ocp.args.Composite) or type(value) is dict:
        return {str(key): _content(item) for key, item in value.items()}
    if isinstance(value, ocp.args.CheckpointArgs):
        return _content(getattr(value, "item", None))
    return value


def _unrankable(manager: ocp.CheckpointManager, metrics: PyTree) -> tuple[BadTensor, ...]:
    """A NaN score can sort as the best, and push the good checkpoints out."""
    scores = [] if metrics is None else [rank(metrics) for rank in _compat.rankings(manager)]
    if not any(np.isnan(as_suspect("", score).values).any() for score in jax.tree.leaves(scores)):
        return ()
    return (BadTensor("metrics", (), "float", 1, 0),)
