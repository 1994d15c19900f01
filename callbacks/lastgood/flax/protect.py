"""Makes the user's own savers refuse a corrupt state."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from lastgood.core.incident import BadTensor
from lastgood.flax import _compat, pytree
from lastgood.flax.checks.layout import loose_suspects
from lastgood.flax.leaves import is_global, suspect
from lastgood.runtime.controller import Controller
from lastgood.runtime.incidents import merged_tensors


def protect(saver: Any, run: Controller) -> Any:
    """An object is changed in place, so that no other reference to it gets round the check."""
    if isinstance(saver, ocp.CheckpointManager):
        saver.save = _manager_save(saver, run)
    elif callable(saver):
        return _function(saver, run)
    elif callable(getattr(saver, "save", None)):
        saver.save = _function(saver.save, run)
    else:
        raise TypeError(f"`protect` takes an Orbax manager or a save function, not {saver!r}.")
    return saver


def _function(save: Callable[..., Any], run: Controller) -> Callable[..., Any]:
    if isinstance(manager := getattr(save, "__self__", None), ocp.CheckpointManager):
        return _manager_save(manager, run, save)

    @functools.wraps(save)
    def protected(*args: Any, **kwargs: Any) -> Any:
        if bad := _corrupt([*args, *kwargs.values()], run):
            run.refuse(bad, f"the checkpoint from {getattr(save, '__name__', 'the saver')}")
            return False
        return save(*args, **kwargs)

    return protected


def _manager_save(
    manager: Any, run: Controller, save: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    inner = save or manager.save
    signature = inspect.signature(inner)

    @functools.wraps(inner)
    def protected(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("force") or manager.should_save(given["step"]):
            bad = _corrupt(
                [given.get("items"), given.get("args")], run, _compat.is_collective(manager)
            )
            if bad := bad or _unrankable(manager, given.get("metrics")):
                run.refuse(bad, f"checkpoint {given['step']} in {manager.directory}")
                return False
        return inner(*args, **kwargs)

    return protected


def _corrupt(values: list[Any], run: Controller, together: bool = False) -> tuple[BadTensor, ...]:
    suspects = [s for value in values for s in loose_suspects(pytree.plain(_content(value)))]
    bad = run.rules.judge_saved(suspects)
    leaves = jax.tree.leaves([pytree.plain(_content(value)) for value in values])
    if together:
        return merged_tensors(run.team.gather(bad))
    sharded = any(is_global(leaf) and not leaf.is_fully_replicated for leaf in leaves)
    return run.shared_verdict(bad) if sharded else bad


def _content(value: Any) -> Any:
    """The pytree inside Orbax's `args`, which are not pytrees themselves."""
    if isinstance(value, ocp.args.Composite) or type(value) is dict:
        items: Mapping[Any, Any] = value
        return {str(key): _content(item) for key, item in items.items()}
    if isinstance(value, ocp.args.CheckpointArgs):
        return _content(getattr(value, "item", None))
    return value


def _unrankable(manager: Any, metrics: Any) -> tuple[BadTensor, ...]:
    """A NaN score can sort as the best, and push the good checkpoints out."""
    scores = [rank(metrics) for rank in _compat.rankings(manager)] if metrics is not None else []
    if not any(np.isnan(suspect("", score).values).any() for score in jax.tree.leaves(scores)):
        return ()
    return (BadTensor("metrics", (), "float", 1, 0),)
