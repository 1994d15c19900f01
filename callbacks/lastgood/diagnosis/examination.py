"""One diagnosis: which replays to make, and what to conclude from them."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from lastgood.core.batch import Arrays, Batch
from lastgood.core.errors import CannotRerun
from lastgood.core.incident import Origin
from lastgood.diagnosis import hints, samples
from lastgood.diagnosis.budget import HANG_S, OPERATIONS, Budget, OverBudget
from lastgood.diagnosis.candidates import MOST_REPLAYS, Candidates, blame
from lastgood.diagnosis.experiments import Outcomes, RunPast
from lastgood.diagnosis.origin import Trail
from lastgood.diagnosis.provenance import Array
from lastgood.diagnosis.replay import CannotTrace, Diagnosis, Replay
from lastgood.diagnosis.rows import Fails, Rows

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


class Examination:
    """Replays one bad step. It fills in `diagnosis` as it goes, so what it has found is kept.

    Args:
        healthy: The batch of the last healthy step.
        growth: How the loss and the gradients grew over the steps before, if they did.
        agree: Gives every rank the first one's answer to a question.

    Attributes:
        outcomes: Those of the experiments.
    """

    def __init__(
        self,
        diagnosis: Diagnosis,
        replay: Replay,
        batch: Batch,
        past: RunPast,
        healthy: Batch | None = None,
        growth: str | None = None,
        agree: Callable[[bool], bool] = bool,
    ) -> None:
        self.outcomes = Outcomes()
        self._diagnosis = diagnosis
        self._replay = replay
        self._batch = batch
        self._past = past
        self._healthy = healthy
        self._growth = growth
        self._agree = agree if replay.collective else bool
        self._budget = Budget()
        self._trail: Trail | None = None

    def run(self, known: Origin | None = None, tested: Outcomes | None = None) -> None:
        """`known` is the origin of the last failure like this one, and `tested` its experiments."""
        diagnosis = self._diagnosis
        if self._replay.trace_only:
            self._trace_once()
            return
        diagnosis.new = known is None
        if not (self._reproduce() and self._trace()):
            return
        candidates = Candidates(self._replay, self._batch, self._past, self._budget)
        self.outcomes = candidates.outcomes
        # Ranks that replay together make no experiments.
        trail = None if self._replay.collective else self._trail
        try:
            if trail and trail.culprit.location:
                trail = replace(trail, lost=candidates.lost_nan(trail.cause))
                self._follow(trail)
            diagnosis.new |= not same_place(known, diagnosis.origin)
            if tested and not diagnosis.new:
                self.outcomes = tested
            elif trail and not self._growth:
                candidates.try_optimizer()
            if not self.outcomes.overshoot:
                self._find_rows(candidates.fails)
                if trail and diagnosis.new:
                    with suppress(OverBudget):
                        self._experiment(trail, candidates)
        finally:
            self._conclude()

    def _reproduce(self) -> bool:
        replay = self._replay
        began = time.monotonic()
        has_failed = replay.reproduce()
        seconds = max(HANG_S, MOST_REPLAYS * (time.monotonic() - began))
        self._budget = Budget(OPERATIONS, seconds, self._agree)
        if not has_failed:
            if self._reads_unwritten_memory(is_clean=False):
                return False
            self._diagnosis.note = replay.if_clean or self._why_it_did_not_repeat()
            if replay.if_clean:
                self._diagnosis.origin = Origin(replay.phase, hint=replay.if_clean)
            return False
        self._diagnosis.origin = Origin(replay.phase)
        self._diagnosis.began_here = True
        if replay.from_source and self._batch.source:
            self._batch = self._batch.source
            self._healthy = self._healthy and self._healthy.source
        return True

    def _reads_unwritten_memory(self, is_clean: bool) -> bool:
        """Whether the step fails with NaN in all new memory, and `is_clean` with a number there."""
        replay = self._replay
        if replay.collective or (replay.if_clean and replay.phase == "update"):
            return False
        with suppress(Exception):
            traced = replay.trace(self._budget, unwritten=math.nan)
            is_read = traced and Trail(*traced).culprit.unwritten
            if traced and is_read and (is_clean or not replay.trace(self._budget)):
                self._follow(Trail(*traced))
                self._diagnosis.began_here = True
                self._conclude()
                return True
        return False

    def _why_it_did_not_repeat(self) -> str:
        inexact = self._replay.inexact
        return f"The failure did not repeat, but {inexact}." if inexact else _NO_REPEAT

    def _trace(self) -> bool:
        """Says whether there is a failure to look into."""
        diagnosis = self._diagnosis
        replay = self._replay
        try:
            traced = replay.trace(self._budget)
        except CannotRerun:
            raise
        except Exception as error:
            why = f"{error}." if isinstance(error, CannotTrace) else f"{error!r:.300}"
            diagnosis.note = f"The step could not be replayed op by op: {why}"
            diagnosis.origin = replay.origin or diagnosis.origin
            return True
        if traced and replay.if_clean and traced[0].constant and not traced[0].nan:
            # A mask in the model's outputs does no harm by itself.
            diagnosis.origin = Origin(replay.phase, hint=replay.if_clean)
            diagnosis.note = replay.if_clean
            return False
        if traced:
            self._follow(Trail(*traced))
        elif self._reads_unwritten_memory(is_clean=True):
            return False
        elif not replay.fails({}):
            diagnosis.origin = None
            diagnosis.note = self._why_it_did_not_repeat()
            return False
        else:
            diagnosis.origin = Origin(replay.phase, hint=_ONLY_COMPILED)
            if cause := replay.trace_compiled(self._budget):
                found = Trail(cause, replay.phase).origin()
                diagnosis.origin = replace(found, hint=_ONLY_COMPILED, chain=())
        return True

    def _trace_once(self) -> None:
        diagnosis = self._diagnosis
        traced = self._replay.trace(self._budget)
        diagnosis.origin = Origin(self._replay.phase)
        # What arrived from another process looks like a constant here.
        if traced and not all(link.constant for link in traced[0].chain()):
            self._follow(Trail(*traced))
            diagnosis.new = True
            diagnosis.began_here = True
            diagnosis.note = "Rows are not searched for where the ranks can only replay together."
        if diagnosis.origin.phase == "input":
            rows = Rows(self._failed_micro_batch(self._batch.arrays()))
            self._blame_rows(rows, rows.nonfinite())
            diagnosis.note = None

    def _follow(self, trail: Trail) -> None:
        self._trail = trail
        self._diagnosis.origin = trail.origin()

    def _find_rows(self, fails: Fails) -> None:
        arrays = self._batch.arrays()
        good = _comparable(self._healthy, arrays)
        # What every step is given alike, such as frozen weights, has no rows to blame.
        constant = {name for name in good or () if good and _equal(arrays[name], good[name])}
        rows = Rows(self._failed_micro_batch(arrays), constant, self._replay.device_axis)
        marked = rows.nonfinite() if self._origin.phase == "input" else ()
        if marked:
            self._blame_rows(rows, marked)
        # With several marked rows, some may be missing labels that the step masks.
        if len(marked) == 1 or not (self._diagnosis.new or any(self._batch.draws)):
            return
        if good and not marked:
            failed = fails(good)
            self._amend(blame=None if failed is None else "state" if failed else "batch")
        # Samples hold more than arrays, so the other batch's may not have fitted in.
        if rows.count and (self._origin.blame != "state" or not rows.is_stacked):
            culprits = rows.culprits(fails, good)
            if culprits:
                self._blame_rows(rows, culprits)
                if self._diagnosis.new and self._origin.phase != "input":
                    self.outcomes.without_rows = rows.passes_without(culprits, fails)

    def _blame_rows(self, rows: Rows, culprits: tuple[int, ...]) -> None:
        self._amend(rows=culprits, blame="batch")
        position = self._replay.failed_micro_batch or 0
        draw = next(iter(self._batch.draws[position:]), None)
        self._amend(samples=samples.of_rows(draw, rows, culprits))

    def _experiment(self, trail: Trail, candidates: Candidates) -> None:
        seen, location = trail.evidence, trail.culprit.location
        if not (seen and location):
            return
        if self._has_diverged:
            candidates.try_snapshot()
        else:
            candidates.try_all(self._origin, seen, location.call)

    def _conclude(self) -> None:
        outcomes = self.outcomes
        source = self._batch.source
        trail = self._trail
        if self._origin.phase == "input" and source and not source.nonfinite():
            self._amend(hint=_MADE_IN_HOOK)
        elif trail:
            seen = trail.evidence
            self._amend(
                hint=trail.hint(outcomes, self._past.updates, self._has_diverged),
                tested=seen and hints.tested(seen, outcomes),
                blame=blame(self._origin, outcomes),
                iteration=None if outcomes.overshoot else self._origin.iteration,
            )

    @property
    def _has_diverged(self) -> bool:
        """In a run that has, the operation that overflowed first is beside the point."""
        return self._growth is not None and self._origin.blame == "state"

    @property
    def _origin(self) -> Origin:
        assert self._diagnosis.origin is not None
        return self._diagnosis.origin

    def _amend(self, **fields: object) -> None:
        self._diagnosis.origin = replace(self._origin, **fields)  # type: ignore[arg-type]

    def _failed_micro_batch(self, arrays: Arrays) -> Arrays:
        position = self._replay.failed_micro_batch
        return {} if position is None else self._batch.split(arrays)[position]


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
