"""Gets a restarted run past what has ended its earlier processes.

One death shows nothing, since a preemption may come at any step. After two on one step, that step
is run with `Care`. After two while the run was diverging, it goes back to a confirmed state.
"""

import logging
from collections.abc import Hashable
from dataclasses import dataclass, field

from lastgood.recovery.snapshots import Snapshot
from lastgood.runtime.context import RunContext, RunPart
from lastgood.runtime.rollback import SnapshotManager
from lastgood.storage.under_way import Progress, UnderWay

_REMEMBERED = 8  # deaths

log = logging.getLogger("lastgood")


@dataclass
class Care:
    """A step in which NaN is stopped where it first appears, before a kernel can die of it.

    Some steps hold NaN on purpose, as for missing labels. So the step ahead of a suspect one only
    `learns` at which places that is `usual`.

    Attributes:
        follows_on: No process has died on this step, but NaN was stopped in the one before.
        found: Where it has been stopped, in words.
    """

    learns: bool
    usual: set[Hashable] = field(default_factory=set)
    follows_on: bool = False
    found: str | None = None

    def stops(self, place: Hashable, name: str) -> bool:
        """Whether NaN at this place makes the step a bad one. The first such is `found`."""
        if self.learns:
            self.usual.add(place)
        if place in self.usual:
            return False
        self.found = self.found or f"it was stopped at {name}, as a process had ended in this step"
        return True


class Deaths(RunPart):
    """Keeps the record of the step under way, and reads what earlier processes have left in it.

    Rank 0 writes it. A rank that dies holds the others up at its step, so that stands for all.

    Attributes:
        has_suspects: A step is still to come that will be run with care.
        has_gone_back: The start has put a confirmed state in the place of the resumed one.
    """

    def __init__(self, context: RunContext, snapshots: SnapshotManager) -> None:
        super().__init__(context)
        policy = self._options.policy
        self.has_suspects = False
        self.has_gone_back = False
        self._is_unusable = False
        self._snapshots = snapshots
        self._may_roll_back = policy.spikes not in (False, "warn") and policy.max_rollbacks > 0
        self._record: UnderWay | None = None
        self._earlier: list[Progress] = []
        self._own: Progress | None = None  # None once this process has ended in good order
        self._suspects: dict[int, int] = {}  # steps, each with the one ahead of it
        self._follow_on = -1  # a step
        self._care: tuple[int, Care] | None = None  # of the attempt under way, and its step
        self._usual: set[Hashable] | None = None

    def start(self) -> None:
        """Call on all ranks, with the state that the run is to begin from."""
        run = self._run
        found = self._comm.on_rank_zero(self._open)
        self._earlier = [death for death in found if death.step >= run.step]
        self._own = Progress(run.step, fatal_nan=any(death.fatal_nan for death in found))
        self._care = self._usual = None
        self._suspects = _suspects(self._earlier, self._options.late)
        self._follow_on = -1
        if self._suspects:
            self._comm.warn(
                "An earlier process has ended in step %d. If NaN turns up there, it is stopped "
                "before a kernel can die of it, and the step is skipped.",
                min(self._suspects),
            )
        self.note_step()
        diverged = [death for death in self._earlier[-2:] if death.diverging]
        steps = [death.step for death in diverged if death.rollbacks >= run.counts["rollback"]]
        self.has_gone_back = len(steps) == 2 and self._may_roll_back and run.step > 0
        if self.has_gone_back:
            # Ahead of the first step, which might not return. That step's incident tells of it.
            self._snapshots.reset(resumed=True)
            self._snapshots.restore("confirmed")
            run.monitor.confirm_collapse(
                f"two processes ended while it was diverging, at steps {steps[0]} and {steps[1]}"
            )

    def note_step(self) -> None:
        """Call when an attempt has been counted."""
        run = self._run
        own = self._own
        if own is None:
            return
        before = own.before if own.step == run.step else own.step
        fatal_nan = own.fatal_nan
        if self._care and self._care[0] != run.step:
            (_, care), self._care = self._care, None
            fatal_nan |= bool(care.found)
            # Where the weights are the cause, the next step fails too.
            if care.found and self._usual is not None:
                self._follow_on = run.step
        suspects = self._suspects
        self.has_suspects = bool(suspects) and max(*suspects, self._follow_on) >= run.step
        self._is_unusable &= own.step == run.step
        own = Progress(run.step, before, run.counts["rollback"], run.is_diverging, fatal_nan)
        self._own = own
        if self._record:
            try:
                self._record.write(own)
            except OSError as error:
                self._give_up(error)

    def care(self) -> Care | None:
        """That with which the next attempt is to be run, if any."""
        step = self._run.step
        if not self.has_suspects:
            return None
        if self._care is None:
            if step in self._suspects or step == self._follow_on:
                follows_on = step not in self._suspects
                self._care = step, Care(False, self._usual or set(), follows_on)
            elif step in self._suspects.values():
                self._usual = set()
                self._care = step, Care(True, self._usual)
            else:
                return None
        return self._care[1]

    @property
    def finding(self) -> str:
        """What care has found in the attempt that is being judged."""
        return (self._care and self._care[1].found) or ""

    def weights_to_try(self) -> Snapshot | None:
        """For a step that has raised: if the run is diverging, weights from before it began to."""
        return self._snapshots.before_divergence() if self._is_diverging() else None

    def suspect_nan(self) -> None:
        """Call when an error has left the device unusable, as an assert in a kernel does."""
        self._is_unusable = True
        if self._own:
            self._own = self._own._replace(fatal_nan=True)
            self.note_step()

    def note_ending(self, by_error: bool, finished: bool) -> bool:
        """Call once the ranks have met to end the run. Says whether it errs in a divergence."""
        is_diverging = self._is_diverging() if by_error else False
        ranks = self._comm.all_gather((by_error, is_diverging))
        answers = [answer for _, answer in ranks]
        if not any(by_error for by_error, _ in ranks):
            self.end_in_good_order(finished)
        elif None in answers:
            self.suspect_nan()
        elif self._own:
            self._own = self._own._replace(diverging=any(answers), survived=not self._is_unusable)
        return any(answers)

    def end_in_good_order(self, finished: bool = False) -> None:
        """For a halt or a preemption that has been saved, or for a run that has `finished`."""
        self._own = None
        if finished:
            self._earlier = []

    def close(self) -> None:
        """Unless it has been told otherwise, this process counts as having died."""
        record, self._record = self._record, None
        kept = [*self._earlier, *filter(None, [self._own])]
        self._own = None
        self.has_suspects = False
        if record:
            self._directory.io.run(lambda: record.close(kept), self._give_up)

    def _is_diverging(self) -> bool | None:
        """None if the device is unusable."""
        run = self._run
        try:
            has_swollen = run.monitor.has_swollen(self._backend.weight_norms())
        except Exception:
            return None
        return self._may_roll_back and (run.is_diverging or has_swollen)

    def _open(self) -> list[Progress]:
        found: list[Progress] = []

        def open_record() -> None:
            if root := self._directory.root:
                record = UnderWay(root)
                found.extend(record.read()[-_REMEMBERED:])
                record.open([death for death in found if death.step >= self._run.step])
                self._record = record

        self.end_in_good_order()  # a run may be started twice
        self.close()
        self._directory.io.run(open_record, self._give_up)
        return list(found)

    def _give_up(self, error: Exception) -> None:
        self._record = None
        log.warning("Could not record the step under way, for a restart after a crash: %s", error)


def _suspects(records: list[Progress], is_late: bool) -> dict[int, int]:
    """The steps that are to be run with care, each with the one ahead of it.

    Jobs are often killed as they start, so it takes more deaths in a process's first step. A
    verdict that is read late leaves it open which of two steps it was.
    """
    deaths = [record for record in records if not record.survived]
    found: dict[int, int] = {}
    for death in deaths:
        alike = [other for other in deaths if abs(other.step - death.step) <= is_late]
        if death.fatal_nan or len(alike) > 1 + all(other.before < 0 for other in alike):
            before = max(other.before for other in alike if other.step == death.step)
            found |= dict.fromkeys((death.step, death.step + is_late), before)
    return found
