"""One diagnosis: which replays to make, and what to conclude from them."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lastgood.core.batch import Arrays, Batch
from lastgood.core.errors import CannotRerun
from lastgood.core.incident import Origin
from lastgood.diagnosis import experiments, faults, hints, samples
from lastgood.diagnosis.experiments import Change, FromSnapshot, Nudge, Outcomes, RunPast, Widen
from lastgood.diagnosis.layout import Substitutes
from lastgood.diagnosis.origin import Trail
from lastgood.diagnosis.provenance import Array, Deadline, OutOfTime
from lastgood.diagnosis.replay import CannotTrace, Diagnosis, Replay
from lastgood.diagnosis.rows import Rows

_TIME_LIMIT_S = 25.0  # for one diagnosis, or as long as `_STEPS` replays take if that is more
_STEPS = 30
# A changed step may loop for ever. It gets so many operations, and this multiple of the trace's.
_OPERATIONS = 5000
_LONGER = 10

OUT_OF_TIME = "The diagnosis ran out of time, and is incomplete."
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
    """Replays one bad step. It fills in `diagnosis` as it goes, so what is found in time is kept.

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
        self._deadline = Deadline(math.inf)
        self._operations = _OPERATIONS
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
        try:
            self._look_for_lost_nan()
            diagnosis.new |= not same_place(known, diagnosis.origin)
            self._find_rows()
            if diagnosis.new:
                with suppress(OutOfTime):
                    self._experiment()
            elif tested:
                self.outcomes = tested
        finally:
            self._word_hint()

    def _reproduce(self) -> bool:
        replay = self._replay
        began = time.monotonic()
        if not replay.reproduce():
            self._diagnosis.note = replay.if_clean or self._why_it_did_not_repeat()
            if replay.if_clean:
                self._diagnosis.origin = Origin(replay.phase, hint=replay.if_clean)
            return False
        seconds = max(_TIME_LIMIT_S, _STEPS * (time.monotonic() - began))
        self._deadline = Deadline(seconds, self._agree)
        self._diagnosis.origin = Origin(replay.phase)
        self._diagnosis.began_here = True
        if replay.from_source and self._batch.source:
            self._batch = self._batch.source
            self._healthy = self._healthy and self._healthy.source
        return True

    def _why_it_did_not_repeat(self) -> str:
        inexact = self._replay.inexact
        return f"The failure did not repeat, but {inexact}." if inexact else _NO_REPEAT

    def _trace(self) -> bool:
        """Says whether there is a failure to look into."""
        diagnosis = self._diagnosis
        replay = self._replay
        try:
            traced = replay.trace(self._deadline)
        except CannotRerun:
            raise
        except Exception as error:
            why = f"{error}." if isinstance(error, CannotTrace) else f"{error!r:.300}"
            diagnosis.note = f"The step could not be replayed op by op: {why}"
            diagnosis.origin = replay.origin or diagnosis.origin
            return True
        self._operations += _LONGER * self._deadline.checks
        if traced and replay.if_clean and traced[0].constant and not traced[0].nan:
            # A mask in the model's outputs does no harm by itself.
            diagnosis.origin = Origin(replay.phase, hint=replay.if_clean)
            diagnosis.note = replay.if_clean
            return False
        if traced:
            self._follow(Trail(*traced))
        elif not replay.fails({}):
            diagnosis.origin = None
            diagnosis.note = self._why_it_did_not_repeat()
            return False
        else:
            diagnosis.origin = Origin(replay.phase, hint=_ONLY_COMPILED)
            if cause := replay.trace_compiled(self._deadline):
                found = Trail(cause, replay.phase).origin()
                diagnosis.origin = replace(found, hint=_ONLY_COMPILED, chain=())
        return True

    def _trace_once(self) -> None:
        diagnosis = self._diagnosis
        traced = self._replay.trace(self._deadline)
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

    def _look_for_lost_nan(self) -> None:
        def cures_input(name: str, value: float) -> bool | None:
            values = self._batch.arrays().get(name)
            if values is None:
                return None
            failed = self._fails({name: np.where(np.isnan(values), value, values)})
            return None if failed is None else not failed

        trail = self._trail
        if trail and trail.culprit.location and not self._replay.collective:
            lost = experiments.lost_nan(trail.cause, self._cures, cures_input)
            self._follow(replace(trail, lost=lost))

    def _find_rows(self) -> None:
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
            failed = self._fails(good)
            self._amend(blame=None if failed is None else "state" if failed else "batch")
        # Samples hold more than arrays, so the other batch's may not have fitted in.
        if rows.count and (self._origin.blame != "state" or not rows.is_stacked):
            culprits = rows.culprits(self._fails, good)
            if culprits:
                self._blame_rows(rows, culprits)
                if self._diagnosis.new and self._origin.phase != "input":
                    self.outcomes.without_rows = rows.passes_without(culprits, self._fails)

    def _blame_rows(self, rows: Rows, culprits: tuple[int, ...]) -> None:
        self._amend(rows=culprits, blame="batch")
        position = self._replay.failed_micro_batch or 0
        draw = next(iter(self._batch.draws[position:]), None)
        self._amend(samples=samples.of_rows(draw, rows, culprits))

    def _experiment(self) -> None:
        trail = self._trail
        seen = trail and trail.evidence
        if not (trail and seen and trail.culprit.location) or self._replay.collective:
            return
        outcomes = self.outcomes
        past = self._past
        singular = faults.explain(seen).kind == "singular"
        if not self._has_diverged:
            zeros = singular and not past.updates and not self._origin.rows
            peaks = self._replay.weight_peaks()
            outcomes.weight = experiments.suspect_weight(peaks, zeros, self._cures)
            if outcomes.weight:
                return
            if self._replay.narrow:
                outcomes.wider = self._cures(Widen("float32"))
            elif singular and seen.dtype == "float32" and hints.has_margin(seen.source):
                outcomes.wide_dtype = "float64"
                outcomes.wider = self._cures(Widen("float64"))
            if singular:
                outcomes.nudged = self._cures(Nudge(trail.culprit.location.call))
        if past.snapshot is not None:
            outcomes.snapshot_step = past.snapshot_step
            outcomes.from_snapshot = self._cures(FromSnapshot(past.snapshot))

    def _word_hint(self) -> None:
        source = self._batch.source
        if self._origin.phase == "input" and source and not source.nonfinite():
            self._amend(hint=_MADE_IN_HOOK)
        elif self._trail:
            hint = self._trail.hint(self.outcomes, self._past.updates, self._has_diverged)
            self._amend(hint=hint)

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

    def _fails(self, substitutes: Substitutes) -> bool | None:
        """None if the step does not take a batch that is made up in this way."""
        self._deadline.check()
        try:
            return self._replay.fails(substitutes)
        except Exception:
            if self._replay.collective:
                raise
            return None

    def _cures(self, change: Change) -> bool | None:
        self._deadline.check()
        try:
            failed = self._replay.fails_with(change, self._deadline.limited(self._operations))
        except (Exception, OutOfTime):
            return None
        return None if failed is None else not failed


def find_origin(replay: Replay, batch: Batch) -> Origin:
    """The origin of a failure outside of any run. Its hint says if the search was cut short."""
    diagnosis = Diagnosis()
    try:
        Examination(diagnosis, replay, batch, RunPast()).run()
    except OutOfTime:
        diagnosis.note = OUT_OF_TIME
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
