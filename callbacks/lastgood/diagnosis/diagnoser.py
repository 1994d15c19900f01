"""One diagnosis: which replays to make, and what to conclude from them."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple, Protocol

from lastgood.core.batch import Batch
from lastgood.core.incident import BadTensor, Origin, Phase
from lastgood.core.stats import StepStats
from lastgood.diagnosis import origin
from lastgood.diagnosis.provenance import Array, Cause, Deadline, OutOfTime
from lastgood.diagnosis.rows import Arrays, Rows

_TIME_LIMIT_S = 25.0  # for one diagnosis, or as long as `_STEPS` replays take if that is more
_STEPS = 30
# For all diagnoses together: this much, plus a share of the run's time.
_ALLOWANCE_S = 120.0
_SHARE = 0.05
_REPEATS = 4  # traced in any case; after these, only the 8th, the 16th and so on
_KINDS = 256
_RECENT = 20

_NO_REPEAT = (
    "The failure did not repeat with the same state, batch and random numbers. That points to "
    "faulty hardware or a nondeterministic kernel, or to code outside of the step."
)
_ONLY_COMPILED = (
    "Only the compiled step fails: the op-by-op replay is clean. Fusion may have changed the "
    "precision or the order of the arithmetic, so compile less of the step, or use float32 there."
)


class Replay(Protocol):
    """A failed step that can be run again, with no effect on the run.

    Attributes:
        collective: All processes must run it at once.
        trace_only: It can be traced one time, to its end, and not be run in any other way.
        changed_state: Running it has changed the live state after all.
    """

    collective: bool
    trace_only: bool
    changed_state: bool = False

    @property
    def phase(self) -> Phase:
        """As far as is known without a trace."""

    def fails(self, substitutes: Arrays) -> bool:
        """Runs the step as it ran before, but with these arrays in the batch."""

    def failed_micro_batch(self, arrays: Arrays) -> Arrays:
        """Of a batch's arrays, those of the micro-batch that failed."""
        return arrays

    def trace(self, deadline: Deadline) -> tuple[Cause, Phase] | None:
        """Runs it op by op. None if it is clean that way."""

    def trace_compiled(self, deadline: Deadline) -> Cause | None:
        """Looks for the cause inside the compiled step, where a framework can."""
        return None

    def save(self, file: BinaryIO) -> None:
        """Writes the batch and the random state."""

    def for_this_rank(self, diagnosis: "Diagnosis") -> "Diagnosis":
        """What `diagnosis` means for this rank's own part of the batch."""
        return diagnosis


class NoReplay(NamedTuple):
    """Why a step cannot be run again, and what is known without that."""

    why: str
    phase: Phase | None = None
    origin: Origin | None = None


@dataclass
class Diagnosis:
    """What one rank found out about a bad step.

    Attributes:
        note: What kept the diagnosis from going further.
        new: The failure is of a new kind, so its batch is worth saving.
        began_here: This rank's own batch fails.
    """

    origin: Origin | None = None
    note: str | None = None
    new: bool = False
    began_here: bool = False


@dataclass
class _FailureKind:
    """Failures that look alike from outside."""

    count: int = 0
    step: int = 0
    origin: Origin | None = None
    mixed: bool = False


class Diagnoser:
    """Replays bad steps to find their origins, within a share of the run's time.

    `agree` gives every rank the first one's answer to a question.
    """

    def __init__(self, agree: Callable[[bool], bool]) -> None:
        self._agree = agree
        self._began = time.monotonic()
        self._spent = 0.0
        self._kinds: dict[int, _FailureKind] = {}
        self._recent: deque[StepStats] = deque(maxlen=_RECENT)

    def add_step(self, stats: StepStats) -> None:
        self._recent.append(stats)

    def forget_steps(self) -> None:
        self._recent.clear()

    def diagnose(
        self,
        step: int,
        tensors: tuple[BadTensor, ...],
        replay: Replay | NoReplay,
        batch: Batch,
        healthy: Batch | None,
        halting: bool,
        bad_data: bool,
    ) -> Diagnosis:
        """Never raises an `Exception`: a diagnosis that crashes costs only the diagnosis."""
        diagnosis = Diagnosis()
        began = time.monotonic()
        try:
            if isinstance(replay, NoReplay):
                diagnosis.note = f"Diagnosis is limited: {replay.why}."
                limited = replay.phase and Origin(replay.phase, hint=diagnosis.note)
                diagnosis.origin = replay.origin or limited
                if marked := Rows(batch.arrays()).nonfinite() if bad_data else ():
                    diagnosis.origin = Origin(
                        "input", rows=marked, hint=diagnosis.note, blame="batch"
                    )
            elif kind := self._worth_a_replay(
                diagnosis, tensors, batch, halting, replay.collective
            ):
                if replay.trace_only:
                    _examine_once(diagnosis, replay, batch)
                else:
                    self._examine(
                        diagnosis, replay, batch, healthy, None if halting else kind.origin
                    )
                kind.mixed |= kind.count > 1 and not _same(kind.origin, diagnosis.origin)
                kind.step = step
                kind.origin = diagnosis.origin
            if diagnosis.origin:
                diagnosis.origin = origin.with_growth(diagnosis.origin, self._growth())
        except OutOfTime:
            diagnosis.note = "The diagnosis ran out of time, and is incomplete."
        except Exception as error:
            diagnosis.note = f"The diagnosis failed, and is incomplete: {error!r:.300}"
        self._spent += time.monotonic() - began
        return diagnosis

    def _worth_a_replay(
        self,
        diagnosis: Diagnosis,
        tensors: tuple[BadTensor, ...],
        batch: Batch,
        halting: bool,
        collective: bool,
    ) -> _FailureKind | None:
        key = hash((tuple(tensor.name for tensor in tensors), batch.nonfinite()))
        if key not in self._kinds and len(self._kinds) >= _KINDS:
            del self._kinds[next(iter(self._kinds))]
        kind = self._kinds.setdefault(key, _FailureKind())
        kind.count += 1
        seen = kind.count > _REPEATS and kind.count.bit_count() > 1
        spent = self._spent > _ALLOWANCE_S + _SHARE * (time.monotonic() - self._began)
        worth = halting or not (seen or spent)
        if self._agree(worth) if collective else worth:
            return kind
        if spent and not seen:
            diagnosis.note = "Not replayed: diagnoses have used up their share of the run's time."
        else:
            diagnosis.note = f"Not replayed: it looks like the failure at step {kind.step}."
            if kind.origin and not kind.mixed:
                diagnosis.origin = replace(kind.origin, rows=None, iteration=None, blame=None)
        return None

    def _examine(
        self,
        diagnosis: Diagnosis,
        replay: Replay,
        batch: Batch,
        healthy: Batch | None,
        known: Origin | None,
    ) -> None:
        """Fills in `diagnosis` as it goes, so that what is found in time is kept."""
        diagnosis.new = known is None
        began = time.monotonic()
        if not replay.fails({}):
            diagnosis.note = _NO_REPEAT
            return
        seconds = max(_TIME_LIMIT_S, _STEPS * (time.monotonic() - began))
        deadline = Deadline(seconds, self._agree if replay.collective else bool)
        diagnosis.origin = Origin(replay.phase)
        diagnosis.began_here = True
        try:
            traced = replay.trace(deadline)
        except Exception as error:
            diagnosis.note = f"The step could not be replayed op by op: {error!r:.300}"
        else:
            if traced:
                diagnosis.origin = origin.from_cause(*traced)
            elif not replay.fails({}):
                diagnosis.origin = None
                diagnosis.note = _NO_REPEAT
                return
            else:
                diagnosis.origin = Origin(replay.phase, hint=_ONLY_COMPILED)
                if cause := replay.trace_compiled(deadline):
                    found = origin.from_cause(cause, replay.phase)
                    diagnosis.origin = replace(found, hint=_ONLY_COMPILED, chain=())

        diagnosis.new |= not _same(known, diagnosis.origin)
        _find_rows(diagnosis, replay, batch.arrays(), healthy, deadline)

    def _growth(self) -> str | None:
        found = []
        for name in self._recent[-1] if self._recent else ():
            seen = [abs(stats[name]) for stats in self._recent if name in stats]
            if grown := origin.growth(seen, least=1000):
                found.append(f"the {name} {grown} steps")
        return ", and ".join(found) or None


def _examine_once(diagnosis: Diagnosis, replay: Replay, batch: Batch) -> None:
    traced = replay.trace(Deadline(math.inf))
    diagnosis.origin = Origin(replay.phase)
    # What arrived from another process looks like a constant here.
    if traced and not all(link.constant for link in traced[0].chain()):
        diagnosis.origin = origin.from_cause(*traced)
        diagnosis.new = True
        diagnosis.began_here = True
        diagnosis.note = "Rows are not searched for where the ranks can only replay together."
    if diagnosis.origin.phase == "input":
        rows = Rows(replay.failed_micro_batch(batch.arrays())).nonfinite()
        diagnosis.origin = replace(diagnosis.origin, rows=rows, blame="batch")
        diagnosis.note = None


def _find_rows(
    diagnosis: Diagnosis, replay: Replay, arrays: Arrays, healthy: Batch | None, deadline: Deadline
) -> None:
    def fails(substitutes: Arrays) -> bool:
        deadline.check()
        return replay.fails(substitutes)

    found = diagnosis.origin
    good = _comparable(healthy, arrays)
    assert found is not None
    # What every step is given alike, such as frozen weights, has no rows to blame.
    varying = {n: v for n, v in arrays.items() if not (good and _equal(v, good[n]))}
    rows = Rows(replay.failed_micro_batch(varying))
    marked = rows.nonfinite() if found.phase == "input" else ()
    if marked:
        found = replace(found, rows=marked, blame="batch")
        diagnosis.origin = found
    # With several marked rows, some may be missing labels that the step masks.
    if len(marked) == 1 or not diagnosis.new:
        return
    if good and not marked:
        found = replace(found, blame="state" if fails(good) else "batch")
        diagnosis.origin = found
    culprits = rows.culprits(fails, good) if found.blame != "state" and rows.count else None
    if culprits:
        diagnosis.origin = replace(found, rows=culprits, blame="batch")


def _equal(left: Array, right: Array) -> bool:
    return left.shape == right.shape and left.tobytes() == right.tobytes()


def _comparable(healthy: Batch | None, arrays: Arrays) -> Arrays | None:
    try:
        found = healthy.arrays() if healthy else {}
    except RuntimeError:
        return None  # it was donated
    return found if found.keys() == arrays.keys() else None


def _same(left: Origin | None, right: Origin | None) -> bool:
    places = [o and (o.phase, o.op, o.file, o.line) for o in (left, right)]
    return places[0] == places[1]
