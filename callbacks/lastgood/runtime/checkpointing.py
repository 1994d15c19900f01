"""Saves the live state, if it is fit for that: on the way, at a halt, and when the run ends."""

import logging
from typing import TYPE_CHECKING

from lastgood.core.errors import TrainingHalted
from lastgood.core.incident import Incident
from lastgood.recovery.escalation import Decision
from lastgood.recovery.retention import Ancestor
from lastgood.report import publish, resume, text
from lastgood.runtime.incidents import merged_tensors

if TYPE_CHECKING:
    from lastgood.runtime.controller import Controller

_NOT_FINITE = "the state is not finite"
# Seconds to wait for the other processes. After an error, most often they never come.
_AFTER_ERROR, _AT_THE_END = 10.0, 1800.0

log = logging.getLogger("lastgood")


class CheckpointManager:
    def __init__(self, run: "Controller") -> None:
        self._run = run

    def save(self, reason: str, confirmed: bool = False) -> str | None:
        """Returns None, or why it could not: that is logged, not raised."""
        run = self._run
        if run.record.run is None:
            return "this run writes no checkpoints"
        if bad := merged_tensors(run.team.gather(run.rules.judge(run.backend.suspects()))):
            if run.record.refused_at != run.step:
                run.refuse(bad, "the guard's own checkpoint")
            return _NOT_FINITE
        run.record.flush()
        here = Ancestor(0, run.past.progress, confirmed)
        return run.saves.commit(run.step, reason, here, run.past.calm, run.backend.draft)

    def finish(self, reason: str, intact: bool = True, force: bool = False) -> None:
        """Saves the last finite state, if there has been an attempt since the last save or `force`.

        `intact` is False if the live state was left half updated.
        """
        run, team = self._run, self._run.team
        run.saves.wait()
        if not run.started:
            return
        met = team.convene("end", _AT_THE_END if reason == "end" else _AFTER_ERROR)
        states = team.gather((run.step, intact, run.saves.saved_at)) if met else []
        if len({step for step, _, _ in states}) != 1:
            log.warning(
                "The processes did not stop at one step, so there is no last save. The newest "
                "checkpoint is %s.",
                (run.record.latest() or "none at all")
                if team.leads
                else "the one that rank 0 names",
            )
            return
        saved_at = states[0][2]
        if saved_at == run.step and not force:
            return
        if all(intact for _, intact, _ in states) and self.save(reason) != _NOT_FINITE:
            return
        newest = run.past.newest
        if newest and newest.step > saved_at and (back := run.past.go_back(confirmed=False)):
            run.warn("The state is not sound. Saving the one from step %d.", back.step)
            self.save(reason)

    def halt(self, incident: Incident, decision: Decision) -> TrainingHalted:
        run = self._run
        failure = self.save("halt")
        saved = "the state before that step"
        if incident.restored_step is not None:
            saved = f"the state before step {incident.restored_step}"
        if decision.diverged and run.past.newest and not failure:
            # Committed last, so that a requeued job does not start from a doomed state.
            with run.past.visiting_confirmed(run.step) as snapshot:
                if snapshot and not self.save("confirmed", confirmed=True):
                    saved += (
                        f", then the confirmed state before step {snapshot.step} to resume from"
                    )
        root, checkpoint = run.record.root, run.team.lead(run.record.latest)
        if failure:
            saved = f"nothing: {failure}. The newest checkpoint is {checkpoint or 'none at all'}"
        else:
            saved += f", finite and verified: {checkpoint}"
        # A loop with no `with` block never closes its guard, and its successor must not be refused.
        self.let_go()
        line = resume.line(run.backend.framework, str(root)) if root and checkpoint else None
        page = run.team.lead(lambda: publish.at_halt(run.record.run, checkpoint))
        return TrainingHalted(text.halt(incident, saved, line, page), incident, checkpoint)

    def let_go(self) -> None:
        """Completes what is being written to the folder, and gives up the claim on it."""
        run = self._run
        try:
            run.saves.wait()
            run.diary.write(run.record.run if run.team.leads else None)
        finally:
            run.record.unlock()
