"""`StepJudge`: gives a finished PyTorch attempt its verdict, and learns from it."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from lastgood.core.options import GuardOptions
from lastgood.diagnosis.diagnoser import NoReplay
from lastgood.runtime.capture import Capture
from lastgood.runtime.protocols import GetProbe
from lastgood.runtime.run import Run
from lastgood.runtime.verdict import Verdict
from lastgood.torch import _compat
from lastgood.torch.capture import entries
from lastgood.torch.capture.attributes import PlainAttributes
from lastgood.torch.capture.schedulers import SchedulerHold
from lastgood.torch.capture.spoilt import newly_spoilt
from lastgood.torch.inventory import StateSnapshot, TorchInventory, weight_norms
from lastgood.torch.replay import infinities
from lastgood.torch.replay.runner import TorchReplay
from lastgood.torch.state import TensorIndex
from lastgood.torch.step import failures
from lastgood.torch.step.attempt import Attempt, kept_attributes
from lastgood.torch.step.edits import EditWatch
from lastgood.torch.step.probe import probe_of

_MAX_IDLE = 100  # attempts with a loss but no update, after which something must be wrong
_MIN_COLLECTED = 2**20  # bytes of a state whose replays are worth a garbage collection

log = logging.getLogger("lastgood")


class StepJudge:
    """Has the run accept each attempt, or undoes it and has it rejected."""

    def __init__(
        self,
        run: Run,
        inventory: TorchInventory,
        schedulers: SchedulerHold,
        warn_once: Callable[[str], None],
        options: GuardOptions,
    ) -> None:
        self._run = run
        self._inventory = inventory
        self._schedulers = schedulers
        self._warn_once = warn_once
        self._can_test = options.diagnose and not inventory.several_ranks  # a repair, by reruns
        self._idle_attempts = 0
        self.forget()

    def forget(self) -> None:
        """Lets go of the buffers and attributes from before earlier steps."""
        self._edits = EditWatch()
        self._healthy: list[tuple[int, Capture]] = []  # the last such step's, and the first one's
        self._rejected: list[Capture] = []  # the last two steps', if they were
        self._sound_start: Capture | None = None  # the Python state ahead of bad steps in a row

    def before_step(self, index: TensorIndex) -> None:
        """Clears away what a rejected step has left for the loop to read."""
        index.plain_attributes.only_spoilt = len(self._rejected) > 1
        incident = self._run.state.last_incident
        for before in self._rejected[:1] if incident else ():
            for attributes, kept in kept_attributes(before):
                attributes.delete_new_spoilt(kept)
        if incident and incident.origin and self._inventory.total_nbytes() > _MIN_COLLECTED:
            gc.collect()  # or a replay's frames would keep its activations through this step

    def judge(self, attempt: Attempt) -> bool:
        """Says whether it was healthy."""
        remark = attempt.read_outcome()
        if attempt.checks.new_infinities:
            self._settle_infinities(attempt, is_bad=bool(remark) or attempt.is_bad)
        get_probe = partial(probe_of, attempt)
        verdict = attempt.verdict(remark)
        if not verdict.cause:
            verdict = self._run.judge(verdict, get_probe)
        self._learn_from(attempt)
        if verdict.cause:
            self._reject(attempt, verdict, get_probe)
        else:
            self._accept(attempt, verdict, get_probe)
        if verdict.short_of_memory:
            self._inventory.do_without_copies()
        return not verdict.cause

    def _settle_infinities(self, attempt: Attempt, is_bad: bool) -> None:
        """Allows those that the step keeps on purpose, and takes the others for its fault."""
        checker = self._inventory.checker
        suspects = list(attempt.checks.new_infinities.values())
        if is_bad:
            meant = [suspect for suspect in suspects if checker.looks_deliberate(suspect)]
        else:
            meant = infinities.kept_on_purpose(attempt.window, suspects)
        self._inventory.allow_infinities(meant)
        attempt.checks.add_bad(checker.find_bad(suspects))

    def _learn_from(self, attempt: Attempt) -> None:
        inventory = self._inventory
        if attempt.bypassed:
            attempt.window.may_bypass = inventory.has_been_bypassed = True
            remedy = "The state is copied ahead of each step, so that a bad one can be undone."
            if inventory.low_memory:
                remedy = "With low_memory, a bad step costs a rollback, and no back-off reaches it."
            self._warn_once(
                f"The weights change with no call to the guarded optimizer.step(). {remedy}"
            )
        if attempt.bypassed or attempt.written_outside_updates():
            inventory.doubt(carry_trained=True)
        elif len(attempt.called) > 1:
            # An optimizer that steps twice can be vetoed after it has changed the state.
            inventory.doubt(carry_trained=False)

    def _accept(self, attempt: Attempt, verdict: Verdict, get_probe: GetProbe) -> None:
        inventory = self._inventory
        checks = attempt.checks
        if inventory.steady.is_watching:
            inventory.steady.find_changed(by_value=inventory.is_thorough)
        if attempt.updated:
            inventory.updates += 1
            self._schedulers.note_update()
        self._rejected = []
        self._sound_start = None
        if not inventory.low_memory:
            this = self._run.state.step, _without_weights(attempt.window.before)
            self._healthy = [this, *(self._healthy[-1:] or [this])]
        is_idle = checks.losses_seen > 0 and not (attempt.called or attempt.bypassed)
        self._idle_attempts = self._idle_attempts + 1 if is_idle else 0
        if self._idle_attempts == _MAX_IDLE:
            log.warning(
                "No guarded optimizer has stepped in %d attempts. If another optimizer or a "
                "GradScaler is at work, lastgood must be given it too.",
                _MAX_IDLE,
            )
        assert checks.weights is not None
        norms = partial(weight_norms, attempt.index, checks.weights, checks.gradients)
        if self._edits.shows_edit(attempt, verdict.stats, inventory.comm):
            self._run.collapses.note_edit()
        if checks.clipping.factor != 1:
            verdict = verdict._replace(clipped_by=checks.clipping.factor)
        self._run.accept(verdict, attempt.window.batch, get_probe, norms)

    def _reject(self, attempt: Attempt, verdict: Verdict, get_probe: GetProbe) -> None:
        inventory = self._inventory
        window = attempt.window
        undone = attempt.undo()
        attempt.drop_gradients()
        self._schedulers.restore()
        self._edits = EditWatch()
        inventory.moments.forget()
        self._rejected = [_without_weights(window.before), *self._rejected[:1]]
        replay = failures.replay_of(attempt)
        repaired = (self.mend() or self._repair_unguarded(attempt)) if undone else ""
        if repaired:  # a rerun then starts from here
            window.before = Capture()
            window.starts.clear()
        if any(inventory.comm.all_gather(bool(repaired))) and not self._still_fails(replay):
            replay = NoReplay("the state was spoilt before the step began")
        verdict = verdict.with_remark(repaired)
        for name in attempt.uncopied[:1]:
            verdict = verdict.with_remark(f"{name} has changed, and was too large for a copy")
        undone = self._run.reject(verdict, undone, window.batch, replay, get_probe)
        if not (undone or attempt.uncopied):
            inventory.doubt(inventory.doubts_updates or attempt.written_outside_updates())
        incident = self._run.state.last_incident
        if incident and incident.restored_step is not None:
            self._healthy = []
        elif attempt.error and attempt.checks.only_overflowed:
            # The error kept the scaler from doing so, and the next step would overflow too.
            for scaler in attempt.index.state.scalers:
                _compat.lower_loss_scale(scaler)
        inventory.check.forget_plans()
        self._schedulers.save(attempt.index.state)

    def mend(self, snapshot: object = None) -> str:
        """Mends buffers and attributes that were spoilt outside of a bad step, and says which.

        Validation may spoil a buffer, and a healthy step may leave NaN in an attribute that only a
        later one reads. An undo would bring that NaN back for ever. NaN in an attribute that
        nothing reads is harmless, so nothing is mended until a step fails.

        Args:
            snapshot: For a last save. It mends what the copies from before steps cannot.
        """
        sources = [
            (before, f" in step {step} or between steps since, and went back to before that step")
            for step, before in self._healthy
        ]
        if isinstance(snapshot, StateSnapshot):
            sources.append((snapshot.rest, ", and went back to a snapshot"))
        remarks = []
        for source, how in sources:
            if names := entries.repair(source, self._inventory.checker.ignores):
                remarks.append(f"{', '.join(dict.fromkeys(names))} had been spoilt{how}")
        return "; ".join(remarks)

    def _repair_unguarded(self, attempt: Attempt) -> str:
        """Takes back NaN that an earlier bad step has left in Python state, and says where.

        A log of the losses may well hold NaN, so reruns must show that this makes the difference.
        """
        window = attempt.window
        starts = window.starts
        earlier = self._sound_start
        self._sound_start = earlier or next(iter(starts), None)
        replay = failures.replay_of(attempt)
        if earlier is None or isinstance(replay, NoReplay) or not self._can_test:
            return ""
        sound, names = newly_spoilt(earlier)
        spoilt = Capture(sound.entries)
        window.starts = []
        with suppress(Exception):
            if names and replay.fails({}):
                sound.restore()
                if not replay.fails({}):
                    return f"{', '.join(names)} had been spoilt by a bad step, and went back"
        spoilt.restore()
        window.starts = starts
        return ""

    def _still_fails(self, replay: TorchReplay | NoReplay) -> bool:
        if isinstance(replay, NoReplay) or not self._can_test:
            return isinstance(replay, NoReplay)
        with suppress(Exception):
            return replay.fails({})
        return False


def _without_weights(before: Capture) -> Capture:
    """The small part of it, which is worth keeping after its step."""
    return before.of([e for e, _ in before.saved if type(e) in (entries.Buffers, PlainAttributes)])
