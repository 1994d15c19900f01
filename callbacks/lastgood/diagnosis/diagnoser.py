"""Decides which of a run's bad steps are worth a diagnosis."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from lastgood.core.batch import Batch
from lastgood.core.errors import CannotRerun
from lastgood.core.incident import BadTensor, Origin
from lastgood.core.stats import StepStats
from lastgood.diagnosis import samples
from lastgood.diagnosis.budget import OverBudget
from lastgood.diagnosis.examination import LIMITED, OVER_BUDGET, Examination, same_place
from lastgood.diagnosis.experiments import Outcomes, RunPast
from lastgood.diagnosis.replay import Diagnosis, NoReplay, Replay
from lastgood.diagnosis.rows import Rows
from lastgood.diagnosis.trail import describe_growth

__all__ = ["Diagnoser", "Diagnosis", "NoReplay", "Replay"]

# For all diagnoses together: this much, plus a share of the run's time.
_ALLOWANCE_S = 120.0
_SHARE = 0.05
_REPEATS = 4  # traced in any case; after these, only the 8th, the 16th and so on
_KINDS = 256
_RECENT = 20


@dataclass
class _FailureKind:
    """Failures that look alike from outside.

    Attributes:
        mixed: Their origins differ.
        samples: All that have been blamed for one.
    """

    count: int = 0
    step: int = 0
    origin: Origin | None = None
    outcomes: Outcomes | None = None
    mixed: bool = False
    samples: set[int] = field(default_factory=set)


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
        past: RunPast,
    ) -> Diagnosis:
        """Never raises an `Exception`: a diagnosis that crashes costs only the diagnosis."""
        diagnosis = Diagnosis()
        began = time.monotonic()
        growth = self._growth()
        try:
            if isinstance(replay, NoReplay):
                _make_do(diagnosis, replay, batch if bad_data else None)
            elif kind := self._worth_a_replay(diagnosis, tensors, batch, halting, replay):
                agree = self._agree if replay.collective else bool
                examination = Examination(
                    diagnosis, replay, batch, past, healthy, bool(growth), agree
                )
                examination.run(None if halting else kind.origin, kind.outcomes)
                _remember(kind, step, diagnosis, examination.outcomes)
        except CannotRerun as why:
            with suppress(Exception):
                limit = NoReplay(str(why), replay.phase, diagnosis.origin or replay.origin)
                _make_do(diagnosis, limit, batch if bad_data else None)
        except OverBudget:
            diagnosis.note = OVER_BUDGET
            if bad_data and not (diagnosis.origin and diagnosis.origin.chain):
                with suppress(Exception):
                    marked = _marked(batch, Origin("input", hint=OVER_BUDGET))
                    diagnosis.origin = marked or diagnosis.origin
        except Exception as error:
            diagnosis.note = f"The diagnosis failed, and is incomplete: {error!r:.300}"
        if diagnosis.origin:
            diagnosis.origin = replace(diagnosis.origin, growth=growth)
        self._spent += time.monotonic() - began
        return diagnosis

    def _worth_a_replay(
        self,
        diagnosis: Diagnosis,
        tensors: tuple[BadTensor, ...],
        batch: Batch,
        halting: bool,
        replay: Replay,
    ) -> _FailureKind | None:
        key = hash((tuple(tensor.name for tensor in tensors), batch.nonfinite()))
        if key not in self._kinds and len(self._kinds) >= _KINDS:
            del self._kinds[next(iter(self._kinds))]
        kind = self._kinds.setdefault(key, _FailureKind())
        kind.count += 1
        drawn = [index for draw in batch.draws if draw for index in draw.indices]
        blamed_before = tuple(index for index in drawn if index in kind.samples)
        other_samples = bool(drawn and kind.origin and kind.origin.samples and not blamed_before)
        seen = kind.count > _REPEATS and kind.count.bit_count() > 1 and not other_samples
        spent = self._spent > _ALLOWANCE_S + _SHARE * (time.monotonic() - self._began)
        worth = halting or not (seen or spent)
        if self._agree(worth) if replay.collective else worth:
            return kind
        if spent and not seen:
            diagnosis.note = "Not replayed: diagnoses have used up their share of the run's time."
            return None
        diagnosis.note = f"Not replayed: it looks like the failure at step {kind.step}."
        if kind.origin and not kind.mixed:
            same = replace(kind.origin, rows=None, samples=blamed_before or None, iteration=None)
            same = replace(same, blame=None) if same.blame in ("batch", "state") else same
            readable = same.phase == "input" and drawn and not replay.collective
            diagnosis.origin = (readable and _marked(batch, same)) or same
        return None

    def _growth(self) -> str | None:
        found = []
        for name in self._recent[-1] if self._recent else ():
            seen = [abs(stats[name]) for stats in self._recent if name in stats]
            if grown := describe_growth(seen, least=1000):
                found.append(f"the {name} {grown} steps")
        return ", and ".join(found) or None


def _make_do(diagnosis: Diagnosis, limit: NoReplay, bad_batch: Batch | None) -> None:
    """Says what is known with no replay."""
    note = diagnosis.note = LIMITED.format(limit.why)
    marked = bad_batch and _marked(bad_batch, Origin("input", hint=note))
    diagnosis.origin = marked or limit.origin or (limit.phase and Origin(limit.phase, hint=note))


def _remember(kind: _FailureKind, step: int, diagnosis: Diagnosis, outcomes: Outcomes) -> None:
    kind.mixed |= kind.count > 1 and not same_place(kind.origin, diagnosis.origin)
    kind.step = step
    kind.origin = diagnosis.origin
    kind.samples.update((diagnosis.origin and diagnosis.origin.samples) or ())
    if diagnosis.new:
        kind.outcomes = replace(outcomes, step=step)


def _marked(batch: Batch, found: Origin) -> Origin | None:
    """`found`, with the rows that hold NaN or Inf in the first micro-batch that has any."""
    for position, arrays in enumerate(batch.split(batch.arrays())):
        rows = Rows(arrays)
        if marked := rows.nonfinite():
            indices = samples.of_rows(next(iter(batch.draws[position:]), None), rows, marked)
            return replace(found, rows=marked, samples=indices, blame="batch")
    return None
