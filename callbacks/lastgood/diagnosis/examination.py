"""One diagnosis: which replays to make, and what to conclude from them."""

import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lastgood.core.batch import Arrays, Batch
from lastgood.core.errors import CannotRerun
from lastgood.core.incident import Origin
from lastgood.diagnosis import hints, samples
from lastgood.diagnosis.budget import HANG_S, OPERATIONS, Budget, OverBudget
from lastgood.diagnosis.candidates import MOST_REPLAYS, Candidates, blame
from lastgood.diagnosis.experiments import Outcomes, RunPast
from lastgood.diagnosis.provenance import Array
from lastgood.diagnosis.replay import CannotTrace, Diagnosis, Replay
from lastgood.diagnosis.rows import Fails, Rows
from lastgood.diagnosis.trail import Trail

LIMITED = "Diagnosis is limited: {}."
OVER_BUDGET = "The diagnosis came to the limit of its work, and is incomplete."
_NO_REPEAT = (
    "The failure did not repeat with the same state, batch and random numbers. That points to "
    "faulty hardware or a nondeterministic kernel, or to code outside of the step."
)
_ONLY_COMPILED = (
    "Only the compiled step fails: the op-by-op replay is clean. Fusion may have changed the "
    "precision or the order of the arithmetic, so compile less of the step, or use float32 there."
)
_MADE_IN_HOOK = (
    "The loader's batch is finite, so a hook ahead of the step has made this value. It did not do "
    "so again in the replay, as when it draws from a random generator of its own."
)


@dataclass
class Examination:
    """Replays one bad step. It fills in `diagnosis` as it goes, so what it has found is kept.

    Attributes:
        healthy: The batch of the last healthy step.
        has_grown: The loss or the gradients grew over the steps before.
        agree: Where ranks replay together, gives all of them the first one's answer to a question.
        outcomes: Those of the experiments.
    """

    diagnosis: Diagnosis
    replay: Replay
    batch: Batch
    past: RunPast
    healthy: Batch | None = None
    has_grown: bool = False
    agree: Callable[[bool], bool] = bool

    def __post_init__(self) -> None:
        self.outcomes = Outcomes()
        self._budget = Budget()
        self._trail: Trail | None = None

    def run(self, known: Origin | None = None, tested: Outcomes | None = None) -> None:
        """`known` is the origin of the last failure like this one, and `tested` its experiments."""
        diagnosis = self.diagnosis
        if self.replay.trace_only:
            self._trace_once()
            return
        diagnosis.new = known is None
        if not (self._reproduce() and self._trace()):
            return
        candidates = Candidates(self.replay, self.batch, self.past, self._budget)
        self.outcomes = candidates.outcomes
        # Ranks that replay together make no experiments.
        trail = None if self.replay.collective else self._trail
        try:
            if trail and trail.culprit.location:
                trail = trail._replace(lost=candidates.lost_nan(trail.cause))
                self._follow(trail)
            diagnosis.new |= not same_place(known, diagnosis.origin)
            if tested and not diagnosis.new:
                self.outcomes = tested
            elif trail and not self.has_grown:
                candidates.try_optimizer()
            if self.outcomes.overshot:
                return
            self._find_rows(candidates.fails)
            if trail and diagnosis.new and (location := trail.culprit.location):
                with suppress(OverBudget):
                    if self._has_diverged:
                        candidates.try_snapshot()
                    else:
                        candidates.try_all(trail, location, bool(self._origin.rows))
        finally:
            self._conclude()

    def _reproduce(self) -> bool:
        replay = self.replay
        began = time.monotonic()
        has_failed = replay.reproduce()
        seconds = max(HANG_S, MOST_REPLAYS * (time.monotonic() - began))
        self._budget = Budget(OPERATIONS, seconds, self.agree)
        if has_failed:
            self.diagnosis.origin = Origin(replay.phase)
            self.diagnosis.began_here = True
            if replay.from_source and self.batch.source:
                self.batch = self.batch.source
                self.healthy = self.healthy and self.healthy.source
        elif not self._reads_unwritten_memory(is_clean=False):
            self._note_no_failure(replay.if_clean)
        return has_failed

    def _reads_unwritten_memory(self, is_clean: bool) -> bool:
        """Whether the step fails with NaN in all new memory, and `is_clean` with a number there."""
        replay = self.replay
        if replay.collective or (replay.if_clean and replay.phase == "update"):
            return False
        with suppress(Exception):
            trail = replay.trace(self._budget, unwritten=math.nan)
            if trail and trail.culprit.unwritten and (is_clean or not replay.trace(self._budget)):
                self._follow(trail)
                self._conclude()
                return True
        return False

    def _note_no_failure(self, meaning: str | None = None) -> None:
        """`meaning` is what that shows, if the replay is only a part of the step."""
        inexact = self.replay.inexact
        why = f"The failure did not repeat, but {inexact}." if inexact else _NO_REPEAT
        self.diagnosis.note = meaning or why
        self.diagnosis.origin = Origin(self.replay.phase, hint=meaning) if meaning else None

    def _trace(self) -> bool:
        """Says whether there is a failure to look into."""
        diagnosis = self.diagnosis
        replay = self.replay
        try:
            trail = replay.trace(self._budget)
        except CannotRerun:
            raise
        except Exception as error:
            why = f"{error}." if isinstance(error, CannotTrace) else f"{error!r:.300}"
            diagnosis.note = f"The step could not be replayed op by op: {why}"
            diagnosis.origin = replay.origin or diagnosis.origin
            return True
        if trail and replay.if_clean and trail.cause.constant and not trail.cause.nan:
            self._note_no_failure(replay.if_clean)  # a mask in the model's outputs does no harm
            return False
        if trail:
            self._follow(trail)
        elif self._reads_unwritten_memory(is_clean=True):
            return False
        elif not replay.fails({}):
            self._note_no_failure()
            return False
        else:
            diagnosis.origin = Origin(replay.phase, hint=_ONLY_COMPILED)
            if cause := replay.trace_compiled(self._budget):
                found = Trail(cause, replay.phase).origin(_ONLY_COMPILED)
                diagnosis.origin = replace(found, chain=())
        return True

    def _trace_once(self) -> None:
        diagnosis = self.diagnosis
        trail = self.replay.trace(self._budget)
        diagnosis.origin = Origin(self.replay.phase)
        # What arrived from another process looks like a constant here.
        if trail and not all(link.constant for link in trail.cause.chain()):
            self._follow(trail)
            diagnosis.new = True
            diagnosis.note = "Rows are not searched for where the ranks can only replay together."
        if diagnosis.origin.phase == "input":
            rows = self._rows(self.batch.arrays())
            self._blame_rows(rows, rows.nonfinite())
            diagnosis.note = None

    def _follow(self, trail: Trail) -> None:
        self._trail = trail
        self.diagnosis.origin = trail.origin(hints.hint(trail, Outcomes()))
        self.diagnosis.began_here = True

    def _find_rows(self, fails: Fails) -> None:
        arrays = self.batch.arrays()
        good = _comparable(self.healthy, arrays)
        # What every step is given alike, such as frozen weights, has no rows to blame.
        constant = {name for name, values in (good or {}).items() if _equal(arrays[name], values)}
        rows = self._rows(arrays, constant)
        marked = rows.nonfinite() if self._origin.phase == "input" else ()
        if marked:
            self._blame_rows(rows, marked)
        # With several marked rows, some may be missing labels that the step masks.
        if len(marked) == 1 or not (self.diagnosis.new or any(self.batch.draws)):
            return
        if good and not marked:
            failed = fails(good)
            self._amend(blame=None if failed is None else "state" if failed else "batch")
        # Samples hold more than arrays, so the other batch's may not have fitted in.
        may_have_rows = self._origin.blame != "state" or not rows.is_stacked
        if rows.count and may_have_rows and (culprits := rows.culprits(fails, good)):
            self._blame_rows(rows, culprits)
            if self.diagnosis.new and self._origin.phase != "input":
                self.outcomes.without_rows = rows.passes_without(culprits, fails)

    def _rows(self, arrays: Arrays, constant: Collection[str] = ()) -> Rows:
        """Those of the micro-batch that has failed."""
        position = self.replay.failed_micro_batch
        own = {} if position is None else self.batch.split(arrays)[position]
        return Rows(own, constant, self.replay.device_axis)

    def _blame_rows(self, rows: Rows, culprits: tuple[int, ...]) -> None:
        self._amend(rows=culprits, blame="batch")
        draw = next(iter(self.batch.draws[self.replay.failed_micro_batch or 0 :]), None)
        self._amend(samples=samples.of_rows(draw, rows, culprits))

    def _conclude(self) -> None:
        outcomes = self.outcomes
        source = self.batch.source
        if self._origin.phase == "input" and source and not source.nonfinite():
            self._amend(hint=_MADE_IN_HOOK)
        elif self._trail:
            self._amend(
                hint=hints.hint(self._trail, outcomes, self.past.updates, self._has_diverged),
                tested=hints.tested(self._trail, outcomes),
                blame=blame(self._origin, outcomes),
                iteration=None if outcomes.overshot else self._origin.iteration,
            )

    @property
    def _has_diverged(self) -> bool:
        """In a run that has, the operation that overflowed first is beside the point."""
        return self.has_grown and self._origin.blame == "state"

    @property
    def _origin(self) -> Origin:
        assert self.diagnosis.origin is not None
        return self.diagnosis.origin

    def _amend(self, **fields: Any) -> None:
        self.diagnosis.origin = replace(self._origin, **fields)


def find_origin(replay: Replay, batch: Batch) -> Origin:
    """The origin of a failure outside of any run. Its hint says if the search was cut short."""
    diagnosis = Diagnosis()
    try:
        Examination(diagnosis, replay, batch, RunPast()).run()
    except OverBudget:
        diagnosis.note = OVER_BUDGET
    except CannotRerun as why:
        diagnosis.note = LIMITED.format(why)
    found = diagnosis.origin or Origin(replay.phase)
    return replace(found, hint=" ".join(filter(None, (found.hint, diagnosis.note))))


def same_place(left: Origin | None, right: Origin | None) -> bool:
    places = [o and (o.phase, o.op, o.file, o.line) for o in (left, right)]
    return places[0] == places[1]


def _equal(left: Array, right: Array) -> bool:
    return left.shape == right.shape and left.tobytes() == right.tobytes()


def _comparable(healthy: Batch | None, arrays: Arrays) -> Arrays | None:
    try:
        found = healthy.arrays() if healthy else {}
    except RuntimeError:
        return None  # it was donated
    return found if found.keys() == arrays.keys() else None
