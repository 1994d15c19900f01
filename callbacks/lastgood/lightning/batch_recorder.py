"""Records an accumulation window, so that a diagnosis can run it again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from lastgood.lightning import _compat, strategies
from lastgood.lightning._compat import FitLoopInternals
from lastgood.runtime.patching import Patches
from lastgood.torch import rng
from lastgood.torch.batch import TorchBatch
from lastgood.torch.replay.runner import ReplayScript
from lastgood.torch.rng import RngState

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class BatchRecorder:
    """Keeps each micro-batch of a step, with the random state and loop counters that it met."""

    def __init__(self, trainer: "Trainer", internals: FitLoopInternals) -> None:
        self._trainer = trainer
        self._internals = internals
        self.clear()

    def attach(self, patches: Patches) -> None:
        patches.wrap(self._trainer.strategy, _compat.BATCH_START, self._around_batch_start)

    def clear(self) -> None:
        self._batches: list[object] = []
        self._rng_states: list[RngState] = []
        self._counters: list[tuple[int, Callable[[], None]]] = []

    def add(self, batch: object, index: int) -> None:
        self._batches.append(batch)
        self._counters.append((index, self._internals.save_counters()))

    def recording(self) -> tuple[TorchBatch, ReplayScript | str]:
        """The step's batches, and the way to run it again or the reason why there is none."""
        batch = TorchBatch(self._batches)
        strategy = self._trainer.strategy
        if strategies.flattens_weights(strategy):
            return batch, "steps are not replayed under FSDPStrategy"
        if self._internals.draws_own_batches:
            return batch, "training_step draws its own batches, so a replay would draw more"
        script = ReplayScript(self._run, self._rng_states, strategy.root_device, quiet=self._quiet)
        return batch, script

    def _around_batch_start(self, hook: Callable[..., None], *args: object) -> None:
        """This is the last hook ahead of the step. Earlier ones may draw random numbers."""
        hook(*args)
        if len(self._rng_states) < len(self._counters):
            self._rng_states.append(rng.capture(self._trainer.strategy.root_device))

    def _run(self, position: int, batch: object) -> object:
        index, restore_counters = self._counters[position]
        restore_counters()  # the step may depend on `global_step`
        return self._internals.optimize(batch, index)

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        trainer = self._trainer
        restore_counters = self._internals.save_counters()
        try:
            with Patches() as patches:
                patches.replace(trainer, _compat.CALLBACKS, [])
                patches.replace(trainer, _compat.PROFILER, _NoProfiler())
                patches.wrap(trainer.lightning_module, _compat.MODULE_LOG, _do_nothing)
                for logger in trainer.loggers:
                    patches.wrap(logger, _compat.LOG_METRICS, _do_nothing)
                yield
        finally:
            restore_counters()


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


class _NoProfiler:
    """A replay ends in mid-step, which would leave a real profiler's timers running."""

    start = _do_nothing
    stop = _do_nothing
    profile = nullcontext
