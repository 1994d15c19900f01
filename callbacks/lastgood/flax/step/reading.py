"""What the host reads of a step's result: bad values, hidden gradients and statistics."""

import math
from typing import NamedTuple

import numpy as np

from lastgood.core.incident import BadTensor
from lastgood.flax.checks.kernels import Squares
from lastgood.flax.checks.update_records import SkippedUpdates
from lastgood.flax.leaves import Leaf, local_suspects
from lastgood.flax.state import JaxState
from lastgood.flax.step.attempt import StepResult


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


def read(step: StepResult, state: JaxState, loss: Leaf) -> Reading:
    """Waits for the device once. An error that the step has raised there comes out here."""
    layout = step.layout
    new = step.leaves
    old = state.leaves
    scales = step.attempt.roles.loss_scales
    if has_grown(step, state):
        by_name = dict(zip(state.layout.names, old, strict=True))
        old = [by_name.get(name, leaf) for name, leaf in zip(layout.names, new, strict=True)]
        scales = []
    flags = [scale.collapsed(old, new) for scale in scales] if scales and state.intact else []
    if layout.records:
        flags.append(layout.records.any_skipped(old, new))
    squares, found = layout.read(new, loss, flags)
    raised = [bool(np.any(flag)) for flag in found]

    skips = layout.records.read(old, new) if layout.records and raised.pop() else None
    overflowed = bool(skips and raised) and any(np.any(s.overflowed(old, new)) for s in scales)
    reading = Reading(
        squares, False, (), (), None if overflowed else skips, any(raised), overflowed
    )
    if not math.isnan(sum(squares.tolist())):
        return reading
    loss_is_bad = loss is not None and np.isnan(squares[-1])
    bad_loss = state.checker.find_bad(local_suspects("loss", loss) if loss_is_bad else [])
    bad_leaves = state.checker.find_bad(layout.suspects(new, squares))
    return reading._replace(flagged=True, bad_loss=bad_loss, bad_leaves=bad_leaves)


def has_grown(step: StepResult, state: JaxState) -> bool:
    return step.layout is not state.layout and step.layout.names != state.layout.names
