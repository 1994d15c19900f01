"""Makes the user's own savers refuse a corrupt state, and follow the run when it goes back."""

import dataclasses
import functools
import inspect
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.errors import InvalidCheckpointError

from lastgood.core.incident import BadTensor
from lastgood.flax import _compat, pytree
from lastgood.flax.check import suspects_in
from lastgood.flax.judge import JaxJudge
from lastgood.flax.leaves import as_suspect, is_global
from lastgood.flax.pytree import PyTree
from lastgood.runtime.patching import Patches
from lastgood.runtime.run_state import RunStatus
from lastgood.runtime.user_saves import save_atomically
from lastgood.storage import owned

T = TypeVar("T")

_NOT_STATE = ("step", "metrics", "custom_metadata", "save_kwargs")
_FOLDER = "abandoned"

log = logging.getLogger("lastgood")


def protect(saver: Any, judge: JaxJudge) -> Any:
    """Wraps a function, or patches an object so that no other reference gets round the check."""
    if callable(saver):
        check = _SaveCheck(getattr(saver, "__self__", None), judge)

        @functools.wraps(saver)
        def protected(*args: Any, **kwargs: Any) -> Any:
            return check.save(saver, *args, **kwargs)

        return protected
    methods = _compat.save_methods(saver)
    if not methods:
        raise TypeError(f"`protect` takes an Orbax manager or a save function, not {saver!r}.")
    check = _SaveCheck(saver, judge)
    patches = Patches(lasting=True)
    for method in methods:
        patches.wrap(saver, method, check.save)
    if _compat.step_manager(saver):
        patches.wrap(saver, _compat.SHOULD_SAVE, check.should_save)
    return saver


class _SaveCheck:
    """What stands between the user and the ways in which one saver writes.

    It moves that saver's checkpoints of steps that the run will take again into a subfolder.
    """

    def __init__(self, saver: object, judge: JaxJudge) -> None:
        self._saver: Any = saver
        self._manager: Any = _compat.step_manager(saver)
        self._judge = judge
        self._rollbacks = 0.0  # at its last save
        self._saving = False  # Orbax's ways to save call each other

    def save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A refusal gives what Orbax gives when it does not save: False, or None for a response."""
        name = getattr(save, "__name__", "the saver")
        refusal = None if name.endswith("_async") else False
        if not self._manager:
            if self._refuses([*args, *kwargs.values()], f"the checkpoint from {name}"):
                return refusal
            return self._save_to_path(save, args, kwargs)
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        if self._saving or "step" not in given:
            return save(*args, **kwargs)
        if not self._admits_step(given):
            return refusal
        self._saving = True
        try:
            return save(*args, **kwargs)
        finally:
            self._saving = False

    def should_save(self, should_save: Callable[[int], bool], step: int) -> bool:
        self._clear_from(step)
        return should_save(step)

    def _admits_step(self, given: dict[str, Any]) -> bool:
        manager = self._manager
        step = given["step"]
        self._clear_from(step)
        overwrite = given.get("overwrite")
        repeated = not overwrite and step in manager.all_steps()
        if not (repeated or overwrite or given.get("force") or self._saver.should_save(step)):
            return False  # asked again, a policy that goes by the clock might say yes
        refused = self._refuses(
            [value for name, value in given.items() if name not in _NOT_STATE],
            f"checkpoint {step} in {manager.directory}",
            collective=_compat.saves_together(manager),
            otherwise_bad=lambda: _unrankable(manager, given.get("metrics")),
        )
        # A skip holds the step counter back, and then this state is saved already.
        return not (refused or (repeated and self._judge.run.state.counts["skip"]))

    def _clear_from(self, step: int) -> None:
        """At the first save after a rollback, moves aside the steps that would rank as newer."""
        manager = self._manager
        if not self._is_first_since_rollback():
            return
        manager.wait_until_finished()
        paths = [_compat.step_path(manager, old) for old in manager.all_steps() if old >= step]
        if paths:
            self._once(lambda: [*map(_move_aside, paths)], _compat.saves_together(manager))
            manager.reload()

    def _save_to_path(
        self, save: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Repeated steps that are in the way move aside."""
        # Flax's saver would rank the abandoned steps as newer, and rotate the new one out.
        if _compat.is_legacy_save(save) and self._is_first_since_rollback():
            paths = self._in_the_way(save, args, kwargs)
        else:
            try:
                return self._write(save, args, kwargs)
            except (ValueError, FileExistsError, InvalidCheckpointError):
                if not (paths := self._in_the_way(save, args, kwargs)):
                    raise
        moved = self._once(lambda: [*map(_move_aside, paths)]) if paths else []
        try:
            return self._write(save, args, kwargs)
        except BaseException:
            if moved:
                self._once(lambda: _move_back(moved, paths))
            raise

    def _write(
        self, save: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Flax's own saver is atomic as it is, and Orbax's processes must all be given one path."""
        comm, state = self._judge.comm, self._judge.state
        is_async = getattr(save, "__name__", "").endswith("_async")
        if is_async or _compat.is_legacy_save(save) or comm.world_size > 1:
            return save(*args, **kwargs)

        def state_bytes() -> int:
            return state.nbytes() if state.intact else 0

        return save_atomically(save, args, kwargs, comm, together=False, state_bytes=state_bytes)

    def _in_the_way(
        self, save: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[epath.Path]:
        """A skip repeats one step. Only a rollback abandons later ones."""
        counts = self._judge.run.state.counts
        if not (counts["rollback"] or counts["skip"]):
            return []
        if _compat.is_legacy_save(save):
            step, stored = _compat.legacy_checkpoints(save, args, kwargs)
            is_ours = counts["rollback"] or max(stored.values(), default=step) == step
            return [path for path, number in stored.items() if is_ours and number >= step]
        named = (v for v in (*args, *kwargs.values()) if isinstance(v, str | os.PathLike))
        return [*filter(_compat.is_orbax_checkpoint, map(epath.Path, named))][:1]

    def _is_first_since_rollback(self) -> bool:
        seen, self._rollbacks = self._rollbacks, self._judge.run.state.counts["rollback"]
        return seen != self._rollbacks

    def _once(self, move: Callable[[], T], collective: bool = True) -> T:
        if not collective:
            return move()
        self._judge.comm.all_gather(None)  # every process has seen the folder as it was
        return self._judge.comm.on_rank_zero(move)

    @jax.transfer_guard("allow")
    def _refuses(
        self,
        values: list[object],
        target: str,
        collective: bool = False,
        otherwise_bad: Callable[[], tuple[BadTensor, ...]] = tuple,
    ) -> bool:
        trees = [pytree.plain(_content(value)) for value in values]
        run = self._judge.run
        self._review_own_states(trees)
        sharded = any(
            is_global(leaf) and not leaf.is_fully_replicated for leaf in jax.tree.leaves(trees)
        )
        together = collective or (sharded and run.gate.all_ranks_come())
        suspects = [suspect for tree in trees for suspect in suspects_in(tree)]
        if not run.gate.allows(suspects, target, together, otherwise_bad=otherwise_bad):
            return True
        self._judge.note_own_save()
        return False

    def _review_own_states(self, saved: PyTree) -> None:
        """Takes note of what the loop has done to each copy of the guard's state in a save."""
        state = self._judge.state
        status = self._judge.run.state.status
        if status not in (RunStatus.STARTED, RunStatus.RUNNING):
            return
        for _, node in pytree.subtrees(saved):
            leaves, structure = jax.tree.flatten(node)
            if structure == state.layout.structure:
                self._judge.skips.journal(state.layout, leaves)
                edited = [i for i, leaf in enumerate(leaves) if leaf is not state.leaves[i]]
                if edited and status is RunStatus.RUNNING:  # the first step shows the weights
                    state.allow_edits(suspects_in(node), edited)


def _content(value: Any, within: tuple[int, ...] = ()) -> PyTree:
    """The pytree inside Orbax's `args` or a plain dataclass, which are not pytrees themselves.

    `within` are the ids of the dataclasses around it, to which it may refer.
    """
    if isinstance(value, ocp.args.Composite) or type(value) is dict:
        return {str(key): _content(item, within) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_content(item, within) for item in value]
    if isinstance(value, ocp.args.CheckpointArgs):
        return _content(getattr(value, "item", None), within)
    is_record = dataclasses.is_dataclass(type(value)) and jax.tree_util.all_leaves([value])
    if is_record and id(value) not in within and not pytree.is_nnx(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: _content(getattr(value, name, None), (*within, id(value))) for name in names}
    return value


def _unrankable(manager: ocp.CheckpointManager, metrics: PyTree) -> tuple[BadTensor, ...]:
    """A NaN score can sort as the best, and push the good checkpoints out."""
    scores = [] if metrics is None else [rank(metrics) for rank in _compat.rankings(manager)]
    if not any(np.isnan(as_suspect("", score).values).any() for score in jax.tree.leaves(scores)):
        return ()
    return (BadTensor("metrics", (), "float", 1, 0),)


def _move_aside(path: epath.Path) -> epath.Path:
    target = owned.move_aside(path, path.parent / _FOLDER)
    log.warning("The run has gone back to before %s, which is now %s.", path, target)
    return target


def _move_back(moved: list[epath.Path], paths: list[epath.Path]) -> None:
    for aside, path in zip(moved, paths, strict=True):
        if not path.exists():
            owned.move(aside, path)
