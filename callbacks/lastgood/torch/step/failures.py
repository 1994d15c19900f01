"""Looks into a step that has gone wrong: an error that it raised, and the way to replay it."""

import logging
from typing import NamedTuple

from lastgood.core.options import GuardOptions
from lastgood.detection.finite import FiniteChecker
from lastgood.diagnosis import raised
from lastgood.diagnosis.diagnoser import NoReplay
from lastgood.diagnosis.raised import RaisedError
from lastgood.runtime.distributed import Communicator
from lastgood.torch.backend import TorchBackend
from lastgood.torch.batch import TorchBatch
from lastgood.torch.replay import error_evidence
from lastgood.torch.replay.runner import FailedStep, ReplayScript, TorchReplay, binds_ranks
from lastgood.torch.results import UNKNOWN
from lastgood.torch.step.attempt import Attempt
from lastgood.torch.step.step_backup import CopyPolicy
from lastgood.torch.undo.copies import CopyTarget

log = logging.getLogger("lastgood")


class Absorbed(NamedTuple):
    """An error that a bad value caused. Its step is now a bad one.

    Attributes:
        reaches_update: Whether the call would have gone on to an update. None if that is not known.
        result: What the call returns when its values are finite, if that was asked for.
        alone: The other ranks have not raised, and are waiting in a collective.
    """

    reaches_update: bool | None = None
    result: object = UNKNOWN
    alone: bool = False


class FailureAnalysis:
    """Tests errors and makes replays, for one run. No step may be open while a replay runs."""

    def __init__(
        self,
        options: GuardOptions,
        checker: FiniteChecker,
        backend: TorchBackend,
        comm: Communicator,
    ) -> None:
        self._options = options
        self._checker = checker
        self._backend = backend
        self._comm = comm
        self._distributed = comm.world_size > 1

    def test_error(
        self,
        attempt: Attempt,
        error: BaseException,
        batch: TorchBatch,
        script: ReplayScript | str,
        wants_result: bool,
        update_stands: bool,
    ) -> Absorbed | None:
        """None unless the evidence shows that NaN or Inf caused `error`. It never raises."""
        try:
            return self._test_error(attempt, error, batch, script, wants_result, update_stands)
        except Exception as failure:
            # As after an assert on a GPU, when no tensor can be read any more.
            log.warning("Could not test whether NaN caused %r: %r", type(error).__name__, failure)
            return None

    def replay(
        self, attempt: Attempt, batch: TorchBatch, script: ReplayScript | str
    ) -> TorchReplay | NoReplay:
        """`script` is the way to run the step again, or the reason why there is none."""
        return self._replay(attempt, attempt.error, batch, script)

    def _test_error(
        self,
        attempt: Attempt,
        error: BaseException,
        batch: TorchBatch,
        script: ReplayScript | str,
        wants_result: bool,
        update_stands: bool,
    ) -> Absorbed | None:
        saw_bad_values = attempt.checks.after_error() or bool(batch.nonfinite())
        if not error_evidence.is_worth_testing(error, saw_bad_values):
            return None
        described = raised.describe(error)
        operands = error_evidence.bad_operands(error)
        found = Absorbed() if operands else None
        if update_stands:
            # A sound update is kept, and the run ends past this batch.
            if self._distributed or not self._checker.find_bad(self._backend.suspects()):
                return None
        elif not attempt.backup.irreversible:
            attempt.backup.undo()
            attempt.backup.reset_interrupted_step()
            replay = self._replay(attempt, described, batch, script)
            if isinstance(replay, TorchReplay) and not replay.collective:
                trial = replay.run_finite(wants_result)
                if trial and replay.fails_with_its_error():
                    found = Absorbed(trial.reaches_update, trial.result)
                # One rank's replay lacks the other ranks' gradients, which may be the bad ones.
                elif not self._distributed or replay.fails_with_its_error():
                    found = None
        if found is None:
            return None
        attempt.backup.reset_interrupted_step()
        attempt.error = attempt.error or described
        if not attempt.checks.bad:
            attempt.checks.add_bad(FiniteChecker().find_bad(operands))
        return found

    def _replay(
        self,
        attempt: Attempt,
        error: RaisedError | None,
        batch: TorchBatch,
        script: ReplayScript | str,
    ) -> TorchReplay | NoReplay:
        checks = attempt.checks
        phase = checks.failed_phase if checks.bad else None
        if error and phase != "backward":
            phase = "backward" if checks.only_overflowed else "forward"
        origin = error.origin if error and phase == "forward" else None
        if isinstance(script, str):
            return NoReplay(script, phase, origin)
        collective = self._distributed and binds_ranks(attempt.index)
        isolated = self._distributed and not collective
        if collective and error:
            return NoReplay("the ranks cannot replay a step that raises", phase, origin)
        if isolated and phase in (None, "update"):
            why = "an update cannot be replayed without the other ranks' gradients"
            return NoReplay(why, phase)
        failed = FailedStep(
            attempt.index.state,
            batch,
            phase,
            len(attempt.called),
            attempt.loss_came_late,
            error.site if error else None,
            may_bypass=attempt.bypassed or attempt.backup.policy >= CopyPolicy.BEFORE_FORWARD,
        )
        copy_target: CopyTarget = "host" if self._options.low_memory else "device"
        return TorchReplay(failed, script, self._checker, copy_target, collective, isolated)
