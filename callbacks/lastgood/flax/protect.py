"""Makes the user's own savers refuse a corrupt state."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from lastgood.core.incident import BadTensor
from lastgood.flax import _compat, pytree
from lastgood.flax.checks.layout import suspects_in
from lastgood.flax.leaves import as_suspect, is_global
from lastgood.flax.pytree import PyTree
from lastgood.runtime.controller import Controller
from lastgood.runtime.patching import Patches
from lastgood.runtime.protocols import SavingRanks


def protect(saver: Any, controller: Controller) -> Any:
    """Wraps a function, or patches an object so that no other reference gets round the check."""
    checked_save = functools.partial(_checked_save, controller)
    if callable(saver):

        @functools.wraps(saver)
        def protected(*args: Any, **kwargs: Any) -> Any:
            return checked_save(getattr(saver, "__self__", None), saver, *args, **kwargs)

        return protected
    if not callable(getattr(saver, "save", None)):
        raise TypeError(f"`protect` takes an Orbax manager or a save function, not {saver!r}.")
    point = _compat.MANAGER_SAVE if isinstance(saver, ocp.CheckpointManager) else _compat.SAVER_SAVE
    Patches(lasting=True).wrap(saver, point, functools.partial(checked_save, saver))
    return saver


def _checked_save(
    controller: Controller, owner: object, save: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Returns False in place of a corrupt save. `save` may be a method of `owner`."""
    if isinstance(owner, ocp.CheckpointManager):
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        will_save = given.get("force") or owner.should_save(given["step"])
        refused = will_save and _refuses(
            controller,
            [given.get("items"), given.get("args")],
            f"checkpoint {given['step']} in {owner.directory}",
            collective=_compat.is_collective(owner),
            otherwise_bad=lambda: _unrankable(owner, given.get("metrics")),
        )
    else:
        target = f"the checkpoint from {getattr(save, '__name__', 'the saver')}"
        refused = _refuses(controller, [*args, *kwargs.values()], target)
    return False if refused else save(*args, **kwargs)


def _refuses(
    controller: Controller,
    values: list[object],
    target: str,
    collective: bool = False,
    otherwise_bad: Callable[[], tuple[BadTensor, ...]] = tuple,
) -> bool:
    trees = [pytree.plain(_content(value)) for value in values]
    sharded = any(
        is_global(leaf) and not leaf.is_fully_replicated for leaf in jax.tree.leaves(trees)
    )
    ranks: SavingRanks = "all" if collective else "probably all" if sharded else "this"
    suspects = [suspect for tree in trees for suspect in suspects_in(tree)]
    return bool(controller.check_user_save(suspects, target, ranks, otherwise_bad))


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
