"""Records an accumulation window, so that a diagnosis can play it again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from lastgood.lightning._compat import FitLoopInternals
from lastgood.runtime.patching import Patches
from lastgood.torch import rng
from lastgood.torch.batch import TorchBatch
from lastgood.torch.replay.runner import ReplayScript


class BatchRecorder:
    def __init__(self, trainer: Any, internals: FitLoopInternals, diagnose: bool) -> None:
        self._trainer = trainer
        self._internals = internals
        self._diagnose = diagnose
        self.clear()

    def clear(self) -> None:
        self._batches: list[Any] = []
        self._streams: list[dict[str, Any]] = []
        self._places: list[tuple[int, Callable[[], None]]] = []

    def add(self, batch: Any, index: int) -> None:
        self._batches.append(batch)
        if self._diagnose:
            self._places.append((index, self._internals.counts()))

    def step_begins(self, original: Callable[..., None], *args: Any) -> None:
        """The last hook ahead of the step. Earlier ones may draw random numbers."""
        original(*args)
        if len(self._streams) < len(self._places):
            self._streams.append(rng.capture(self._trainer.strategy.root_device))

    def recording(self) -> tuple[TorchBatch, ReplayScript | str]:
        window = TorchBatch(self._batches)
        if self._internals.draws_own_batches:
            return window, "training_step draws its own batches, so a replay would draw more"
        device = self._trainer.strategy.root_device
        return window, ReplayScript(self._run, self._streams, device, quiet=self._quiet)

    def _run(self, unit: int, batch: Any) -> None:
        index, rewind_counts = self._places[unit]
        rewind_counts()  # the step may depend on `global_step`
        self._internals.optimize(batch, index)

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        trainer, patches = self._trainer, Patches()
        callbacks, profiler, put_back = (
            trainer.callbacks,
            trainer.profiler,
            self._internals.counts(),
        )
        trainer.callbacks, trainer.profiler = [], _NoProfiler()
        patches.wrap(trainer.lightning_module, "log", _nothing)
        for logger in trainer.loggers:
            patches.wrap(logger, "log_metrics", _nothing)
        try:
            yield
        finally:
            patches.remove()
            trainer.callbacks, trainer.profiler = callbacks, profiler
            put_back()


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _NoProfiler:
    """A replay ends in mid-step, which would leave a real profiler's timers running."""

    start = stop = _nothing
    profile = nullcontext
