"""Looks into a step that has gone wrong: an error that it raised, and the way to replay it.

No step may be open meanwhile.
"""

import logging
from contextlib import suppress
from typing import NamedTuple

from lastgood.core.errors import CannotRerun
from lastgood.detection.finite import FiniteChecker
from lastgood.diagnosis import raised
from lastgood.diagnosis.diagnoser import NoReplay
from lastgood.diagnosis.experiments import FromSnapshot
from lastgood.diagnosis.raised import RaisedError
from lastgood.recovery.snapshots import Snapshot
from lastgood.runtime.deaths import Deaths
from lastgood.torch.replay import error_evidence, finite_values
from lastgood.torch.replay.runner import FailedStep, TorchReplay
from lastgood.torch.results import UNKNOWN
from lastgood.torch.step.attempt import Attempt

log = logging.getLogger("lastgood")


class Absorbed(NamedTuple):
    """An error that a bad value or a divergence has caused. Its step is now a bad one.

    Attributes:
        reaches_update: Whether the call would have gone on to an update. None if that is not known.
        result: What the call returns when its values are finite, if that was asked for.
    """

    reaches_update: bool | None = None
    result: object = UNKNOWN


def test_error(
    attempt: Attempt, error: BaseException, wants_result: bool, update_stands: bool, deaths: Deaths
) -> Absorbed | None:
    """None unless NaN, Inf or diverged weights are shown to be its cause. It never raises."""
    try:
        found = _test_error(attempt, error, wants_result, update_stands)
        may_blame_weights = not (found or attempt.irreversible) and error_evidence.may_be_tested(
            error
        )
        if may_blame_weights and (snapshot := deaths.weights_to_try()):
            return _test_with_older_weights(attempt, error, wants_result, snapshot)
        return found
    except Exception as failure:
        # As after an assert on a GPU, when no tensor can be read any more.
        log.warning("Could not test whether NaN caused %r: %r", type(error).__name__, failure)
        deaths.suspect_nan()
        return None


def would_reach_update(attempt: Attempt) -> bool | None:
    """For a bad step with no update: whether it makes one on finite values, if that is known."""
    with suppress(Exception):
        attempt.undo()
        if not attempt.window.inventory.several_ranks:
            trial = finite_values.run_finite(_failed_step(attempt, attempt.error), to_the_end=False)
            return trial.reaches_update if trial else None
    return None


def replay_of(attempt: Attempt) -> TorchReplay | NoReplay:
    window = attempt.window
    error = attempt.error
    failed = _failed_step(attempt, error)
    origin = error.origin if error and failed.phase == "forward" else None
    obstacle = window.obstacle
    if error and window.is_collective:
        obstacle = obstacle or "the ranks cannot replay a step that raises"
    elif (
        window.inventory.several_ranks
        and not window.is_collective
        and failed.phase in (None, "update")
    ):
        obstacle = obstacle or "an update cannot be replayed without the other ranks' gradients"
    if obstacle:
        return NoReplay(obstacle, failed.phase, origin)
    replay = TorchReplay(failed)
    replay.origin = origin
    return replay


def _test_error(
    attempt: Attempt, error: BaseException, wants_result: bool, update_stands: bool
) -> Absorbed | None:
    window = attempt.window
    inventory = window.inventory
    saw_bad_values = attempt.checks.after_error() or bool(window.batch.nonfinite())
    if not error_evidence.is_worth_testing(error, saw_bad_values):
        return None
    described = raised.describe(error)
    operands = error_evidence.bad_operands(error)
    found = Absorbed() if operands else None
    if update_stands:
        # A sound update is kept, and the run ends past this batch.
        if inventory.several_ranks or not inventory.checker.find_bad(inventory.suspects()):
            return None
    elif not attempt.irreversible:
        attempt.undo()
        attempt.reset_interrupted_step()
        if not window.is_collective:
            with suppress(CannotRerun):
                found = _test_by_rerun(_failed_step(attempt, described), wants_result, found)
    if found is None:
        return None
    attempt.reset_interrupted_step()
    attempt.error = attempt.error or described
    if not attempt.checks.bad:
        attempt.checks.add_bad(FiniteChecker().find_bad(operands))
    return found


def _test_by_rerun(
    failed: FailedStep, wants_result: bool, by_operands: Absorbed | None
) -> Absorbed | None:
    """The error must go away on finite values, and come back without them."""
    several_ranks = failed.window.inventory.several_ranks
    trial = finite_values.run_finite(failed, wants_result)
    raises_again = (trial or several_ranks) and finite_values.raises_again(failed)
    if trial and raises_again:
        return Absorbed(trial.reaches_update, trial.result)
    # One rank's replay lacks the other ranks' gradients, which may be the bad ones.
    return by_operands if several_ranks and not raises_again else None


def _test_with_older_weights(
    attempt: Attempt, error: BaseException, wants_result: bool, snapshot: Snapshot
) -> Absorbed | None:
    """The error must go away with the snapshot's weights, and come back with the live ones."""
    attempt.undo()
    attempt.reset_interrupted_step()
    described = raised.describe(error)
    failed = _failed_step(attempt, described)
    trial = finite_values.ErrorTrial(failed, None, wants_result, FromSnapshot(snapshot.state))
    try:
        attempt.window.rerun(trial)
        if trial.raised_again or not finite_values.raises_again(failed):
            return None
    except CannotRerun:
        return None
    attempt.error = described.from_divergence(snapshot.step)
    return Absorbed(trial.reaches_update, trial.result)


def _failed_step(attempt: Attempt, error: RaisedError | None) -> FailedStep:
    checks = attempt.checks
    phase = checks.failed_phase if checks.bad else None
    if error and phase != "backward":
        phase = "backward" if checks.only_overflowed else "forward"
    site = error.site if error else None
    calls = len(attempt.called)
    return FailedStep(
        attempt.window, phase, calls, attempt.loss_came_late, site, frozenset(checks.bad)
    )
