"""Gathers each healthy step's sizes, and writes them out now and then."""

import logging
import time
from collections.abc import Sequence

from lastgood.detection.monitor import WeightNorm
from lastgood.detection.spikes import StepStats
from lastgood.storage import history
from lastgood.storage.folder import Folder
from lastgood.storage.history import Layers

_SECONDS, _REMOTE_SECONDS = 10.0, 120.0
_MOST = 20_000  # steps that wait in memory
_LAYERS = 200  # of a larger model, only those whose norms changed most

log = logging.getLogger("lastgood")


class HistoryWriter:
    def __init__(self) -> None:
        self._stretches: list[tuple[int, list[StepStats]]] = []
        self._layers: list[Layers] = []
        self._next = -1
        self._waiting = 0
        self._written = time.monotonic()
        self._warned = False

    def passed(self, step: int, sizes: StepStats) -> None:
        if step != self._next:
            self._stretches.append((step, []))
        self._stretches[-1][1].append(sizes)
        self._next = step + 1
        self._waiting += 1

    def trouble(self, step: int, seen: Sequence[tuple[int, list[WeightNorm]]]) -> None:
        """Notes the weights' norms on the way to a rollback or a halt."""
        values = [{norm.name: norm.value for norm in norms} for _, norms in seen]
        first, last = values[0], values[-1]
        names = sorted(last, key=lambda name: -last[name] / (first.get(name) or float("inf")))
        norms = {name: [known.get(name) for known in values] for name in names[:_LAYERS]}
        self._layers.append(Layers(step, [at for at, _ in seen], norms))

    def tend(self, run: Folder | None) -> None:
        seconds = _SECONDS if run and run.path else _REMOTE_SECONDS
        if self._waiting >= _MOST or time.monotonic() - self._written > seconds:
            self.write(run)

    def write(self, run: Folder | None) -> None:
        """With no `run`, what has gathered is dropped."""
        stretches, layers = self._stretches, self._layers
        self._stretches, self._layers, self._next, self._waiting = [], [], -1, 0
        try:
            if run and (stretches or layers):
                history.append(run, stretches, layers)
        except OSError as error:
            if not self._warned:
                log.warning("Could not write the history for the report in %s: %s", run, error)
            self._warned = True
        self._written = time.monotonic()
