"""Gathers each healthy step's statistics for the report, and writes them out now and then."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from lastgood.core.stats import StepStats, WeightNorm
from lastgood.runtime.context import RunContext, RunPart
from lastgood.storage import history
from lastgood.storage.history import Layers

_INTERVAL_S = 10.0
_REMOTE_INTERVAL_S = 120.0
_MAX_BUFFERED_STEPS = 20_000
_MAX_LAYERS = 200  # of a larger model, only those whose norms changed most

log = logging.getLogger("lastgood")


class HistoryWriter(RunPart):
    """Buffers the run's history. Rank 0 writes it, and the other ranks drop theirs.

    Attributes:
        due_at: The time of the next write.
    """

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._warned = False
        self._stretches: list[tuple[int, list[StepStats]]] = []
        self._layers: list[Layers] = []
        self._next_step = -1
        self._buffered_steps = 0
        self.due_at = time.monotonic() + _INTERVAL_S

    def add_step(self, step: int, stats: StepStats) -> None:
        if step != self._next_step:
            self._stretches.append((step, []))
        self._stretches[-1][1].append(stats)
        self._next_step = step + 1
        self._buffered_steps += 1

    def add_norms(self, step: int, seen: Sequence[tuple[int, Sequence[WeightNorm]]]) -> None:
        """Takes the weights' norms at some steps on the way to a rollback or a halt."""
        by_name = [{norm.name: norm.value for norm in norms} for _, norms in seen]
        first = by_name[0]
        last = by_name[-1]
        names = sorted(last, key=lambda name: -last[name] / (first.get(name) or math.inf))
        norms = {name: [values.get(name) for values in by_name] for name in names[:_MAX_LAYERS]}
        self._layers.append(Layers(step, [at for at, _ in seen], norms))

    def flush_if_due(self) -> None:
        full = self._buffered_steps >= _MAX_BUFFERED_STEPS
        if full or time.monotonic() >= self.due_at:
            io = self._directory.io
            # Through a long outage the history is dropped, since it would grow without bound.
            if full or not io.stalled:
                io.run(self._take())

    def flush(self) -> None:
        self._take()()

    def _take(self) -> Callable[[], None]:
        """Empties the buffer, and returns the function that writes what it held."""
        write = partial(self._write, self._stretches, self._layers)
        self._stretches = []
        self._layers = []
        self._next_step = -1
        self._buffered_steps = 0
        folder = self._directory.run
        interval = _INTERVAL_S if folder and not folder.is_bucket else _REMOTE_INTERVAL_S
        self.due_at = time.monotonic() + interval
        return write

    def _write(self, stretches: list[tuple[int, list[StepStats]]], layers: list[Layers]) -> None:
        folder = self._directory.run
        try:
            if folder and self._comm.is_rank_zero and (stretches or layers):
                history.append(folder, stretches, layers)
        except OSError as error:
            if not self._warned:
                log.warning("Could not write the history for the report in %s: %s", folder, error)
            self._warned = True
