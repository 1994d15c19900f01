"""One diagnosis: which replays to make, and what to conclude from them."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple, Protocol

from lastgood.core.incident import BadTensor, Origin, Phase
from lastgood.detection.spikes import StepStats
from lastgood.diagnosis import origin
from lastgood.diagnosis.provenance import Array, Cause, Deadline, OutOfTime
from lastgood.diagnosis.rows import Arrays, Rows

_SECONDS = 25.0  # for one diagnosis, or as long as `_STEPS` replays take if that is more
_STEPS = 30
_ALLOWANCE, _SHARE = 120.0, 0.05  # for all diagnoses: seconds, plus a share of the run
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


class Batch(Protocol):
    """What one attempt was given. Most are never read."""

    def size(self) -> float:
        """The bytes that it keeps alive."""

    def nonfinite(self) -> frozenset[str]:
        """The names of the parts that hold NaN or Inf."""

    def arrays(self) -> Arrays:
        """Host copies of its arrays, by name."""


class Replay(Protocol):
    """A failed step that can be run again, with no effect on the run.

    Attributes:
        shared: All processes must run it at once.
        once: It can be traced one time, to its end, and not be run in any other way.
    """

    shared: bool
    once: bool

    @property
    def phase(self) -> Phase:
        """As far as is known without a trace."""

    def fails(self, substitutes: Arrays) -> bool:
        """Runs the step as it ran before, but with these arrays in the batch."""

    def own_rows(self, arrays: Arrays) -> Arrays:
        """Of a batch's arrays, those of the micro-batch that failed."""

    def trace(self, deadline: Deadline) -> tuple[Cause, Phase] | None:
        """Runs it op by op. None if it is clean that way."""

    def narrow(self, deadline: Deadline) -> Cause | None:
        """Looks for the cause inside the compiled step."""

    def save(self, file: BinaryIO) -> None:
        """Writes the batch and the random state."""

    def localized(self, finding: "Diagnosis") -> "Diagnosis":
        """What `finding` means for this process's own part of the batch."""


class NoReplay(NamedTuple):
    """Why a step cannot be run again, and its phase if that is known."""

    why: str
    phase: Phase | None = None


@dataclass
class Diagnosis:
    """`new` is set if the batch is worth saving, and `began_here` if this process's own fails."""

    origin: Origin | None = None
    note: str | None = None
    new: bool = False
    began_here: bool = False


@dataclass
class _Kind:
    """Failures that look alike from outside."""

    count: int = 0
    step: int = 0
    origin: Origin | None = None
    mixed: bool = False


class Diagnoser:
    """`agree` gives every process the first one's answer to a question."""

    def __init__(self, agree: Callable[[bool], bool]) -> None:
        self._agree = agree
        self._began = time.monotonic()
        self._spent = 0.0
        self._kinds: dict[int, _Kind] = {}
        self._recent: deque[StepStats] = deque(maxlen=_RECENT)

    def passed(self, sizes: StepStats) -> None:
        self._recent.append(sizes)

    def rewound(self) -> None:
        self._recent.clear()

    def __call__(
        self,
        step: int,
        tensors: tuple[BadTensor, ...],
        replay: Replay | NoReplay,
        batch: Batch,
        healthy: Batch | None,
        halting: bool,
        blamed: bool,
    ) -> Diagnosis:
        """Never raises an `Exception`: a diagnosis that crashes costs only the diagnosis."""
        finding, began = Diagnosis(), time.monotonic()
        try:
            if isinstance(replay, NoReplay):
                finding.note = f"Diagnosis is limited: {replay.why}."
                finding.origin = replay.phase and Origin(replay.phase, hint=finding.note)
                if marked := Rows(batch.arrays()).nonfinite() if blamed else ():
                    finding.origin = Origin("input", rows=marked, hint=finding.note, blame="batch")
            elif kind := self._worth_a_replay(finding, tensors, batch, halting, replay.shared):
                if replay.once:
                    _examine_once(finding, replay, batch)
                else:
                    self._examine(finding, replay, batch, healthy, None if halting else kind.origin)
                kind.mixed |= kind.count > 1 and not _same(kind.origin, finding.origin)
                kind.step, kind.origin = step, finding.origin
            if finding.origin:
                finding.origin = origin.with_growth(finding.origin, self._growth())
        except OutOfTime:
            finding.note = "The diagnosis ran out of time, and is incomplete."
        except Exception as error:
            finding.note = f"The diagnosis failed, and is incomplete: {error!r:.300}"
        self._spent += time.monotonic() - began
        return finding

    def _worth_a_replay(
        self,
        finding: Diagnosis,
        tensors: tuple[BadTensor, ...],
        batch: Batch,
        halting: bool,
        shared: bool,
    ) -> _Kind | None:
        key = hash((tuple(tensor.name for tensor in tensors), batch.nonfinite()))
        if key not in self._kinds and len(self._kinds) >= _KINDS:
            del self._kinds[next(iter(self._kinds))]
        kind = self._kinds.setdefault(key, _Kind())
        kind.count += 1
        seen = kind.count > _REPEATS and kind.count.bit_count() > 1
        spent = self._spent > _ALLOWANCE + _SHARE * (time.monotonic() - self._began)
        worth = halting or not (seen or spent)
        if self._agree(worth) if shared else worth:
            return kind
        if spent and not seen:
            finding.note = "Not replayed: diagnoses have used up their share of the run's time."
        else:
            finding.note = f"Not replayed: it looks like the failure at step {kind.step}."
            if kind.origin and not kind.mixed:
                finding.origin = replace(kind.origin, rows=None, iteration=None, blame=None)
        return None

    def _examine(
        self,
        finding: Diagnosis,
        replay: Replay,
        batch: Batch,
        healthy: Batch | None,
        known: Origin | None,
    ) -> None:
        """Fills in `finding` as it goes, so that what is found in time is kept."""
        finding.new, began = known is None, time.monotonic()
        if not replay.fails({}):
            finding.note = _NO_REPEAT
            return
        seconds = max(_SECONDS, _STEPS * (time.monotonic() - began))
        deadline = Deadline(seconds, self._agree if replay.shared else bool)
        finding.origin, finding.began_here = Origin(replay.phase), True
        try:
            traced = replay.trace(deadline)
        except Exception as error:
            finding.note = f"The step could not be replayed op by op: {error!r:.300}"
        else:
            if traced:
                finding.origin = origin.of_cause(*traced)
            elif not replay.fails({}):
                finding.origin, finding.note = None, _NO_REPEAT
                return
            else:
                finding.origin = Origin(replay.phase, hint=_ONLY_COMPILED)
                if cause := replay.narrow(deadline):
                    found = origin.of_cause(cause, replay.phase)
                    finding.origin = replace(found, hint=_ONLY_COMPILED, chain=())

        finding.new |= not _same(known, finding.origin)
        _find_rows(finding, replay, batch.arrays(), healthy, deadline)

    def _growth(self) -> str | None:
        found = []
        for name in self._recent[-1] if self._recent else ():
            seen = [abs(sizes[name]) for sizes in self._recent if name in sizes]
            if grown := origin.growth(seen, least=1000):
                found.append(f"the {name} {grown} steps")
        return ", and ".join(found) or None


def _examine_once(finding: Diagnosis, replay: Replay, batch: Batch) -> None:
    traced = replay.trace(Deadline(math.inf))
    finding.origin = Origin(replay.phase)
    # What arrived from another process looks like a constant here.
    if traced and not all(link.constant for link in traced[0].chain()):
        finding.origin, finding.new, finding.began_here = origin.of_cause(*traced), True, True
        finding.note = "Rows are not searched for where the ranks can only replay together."
    if finding.origin.phase == "input":
        rows = Rows(replay.own_rows(batch.arrays())).nonfinite()
        finding.origin, finding.note = replace(finding.origin, rows=rows, blame="batch"), None


def _find_rows(
    finding: Diagnosis, replay: Replay, arrays: Arrays, healthy: Batch | None, deadline: Deadline
) -> None:
    def fails(substitutes: Arrays) -> bool:
        deadline.check()
        return replay.fails(substitutes)

    found, good = finding.origin, _comparable(healthy, arrays)
    assert found is not None
    # What every step is given alike, such as frozen weights, has no rows to blame.
    varying = {n: v for n, v in arrays.items() if not (good and _equal(v, good[n]))}
    rows = Rows(replay.own_rows(varying))
    marked = rows.nonfinite() if found.phase == "input" else ()
    if marked:
        finding.origin = found = replace(found, rows=marked, blame="batch")
    # With several marked rows, some may be missing labels that the step masks.
    if len(marked) == 1 or not finding.new:
        return
    if good and not marked:
        finding.origin = found = replace(found, blame="state" if fails(good) else "batch")
    if found.blame != "state" and rows.count and (culprits := rows.culprits(fails, good)):
        finding.origin = replace(found, rows=culprits, blame="batch")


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
