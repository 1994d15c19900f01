"""Records an accumulation window, so that a diagnosis can run it again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lastgood.core.batch import Draw
from lastgood.lightning import _compat, strategies, user_hooks
from lastgood.lightning._compat import FitLoopInternals
from lastgood.lightning.user_hooks import LoadedBatches
from lastgood.runtime.patching import Patches
from lastgood.torch import rng
from lastgood.torch.batch import TorchBatch
from lastgood.torch.replay.isolation import SavedInstanceDict
from lastgood.torch.replay.runner import Preparation, ReplayScript
from lastgood.torch.rng import RngState
from lastgood.torch.samples import SampleTracker

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class _Loaded(NamedTuple):
    """A micro-batch as its loader gave it, and the random state that the hooks then met."""

    batch: object
    rng_state: RngState


class BatchRecorder:
    """Keeps each micro-batch of a step, with the random state and loop counters that it met.

    Args:
        diagnose: Whether to keep what only a diagnosis needs: the samples' indices, and each batch
            from before the user's hooks.
    """

    def __init__(
        self, trainer: "Trainer", internals: FitLoopInternals, diagnose: bool = True
    ) -> None:
        self._trainer = trainer
        self._internals = internals
        self._diagnose = diagnose
        self._samples = SampleTracker(Patches())
        self._loaded_batches = LoadedBatches()
        self._hooks_may_change: bool | None = None
        self._replaying = False
        self.clear()

    def attach(self, patches: Patches) -> None:
        strategy = self._trainer.strategy
        patches.wrap(strategy, _compat.BATCH_START, self._around_batch_start)
        if self._diagnose:
            self._samples = SampleTracker(patches)
            self._hooks_may_change = None
            patches.wrap(strategy, _compat.PROCESS_LOADER, self._around_process_loader)
            # The resume has a patch of its own on this method.
            own = Patches()
            own.wrap(self._trainer.precision_plugin, _compat.CONVERT_INPUT, self._around_input)
            patches.defer(own.remove)

    def clear(self) -> None:
        self._batches: list[object] = []
        self._rng_states: list[RngState] = []
        self._counters: list[tuple[int, Callable[[], None]]] = []
        self._draws: list[Draw | None] = []
        self._loaded: list[_Loaded] = []
        self._next_draw: Draw | None = None
        self._rng_before_hooks: RngState | None = None

    def add(self, batch: object, index: int) -> None:
        self._batches.append(batch)
        self._counters.append((index, self._internals.save_counters()))
        self._draws.append(self._next_draw)

    def recording(self) -> tuple[TorchBatch, ReplayScript | str]:
        """The step's batches, and the way to run it again or the reason why there is none."""
        batch = TorchBatch(self._batches, self._draws)
        if self._loaded and len(self._loaded) == len(self._batches):
            batch.source = TorchBatch([loaded.batch for loaded in self._loaded], self._draws)
        if strategies.flattens_weights(self._trainer.strategy):
            return batch, "steps are not replayed under FSDPStrategy"
        if self._internals.draws_own_batches:
            return batch, "training_step draws its own batches, so a replay would draw more"
        return batch, self._script(())

    # Recording.

    def _around_process_loader(self, process: Callable[[object], object], loader: object) -> object:
        processed = process(loader)
        if self._trainer.training:
            self._samples.follow(processed)
        return processed

    def _around_input(self, convert: Callable[[object], object], batch: object) -> object:
        """This is the first thing that happens to a batch."""
        trainer = self._trainer
        if trainer.training and not self._replaying and not self._internals.draws_own_batches:
            alone = len(self._internals.loaders) == 1
            ahead = len(self._internals.prefetched)
            self._next_draw = self._samples.latest(ahead) if alone else None
            if self._hooks_may_change is None:
                self._hooks_may_change = user_hooks.may_change_batches(trainer)
            if self._hooks_may_change:
                self._loaded_batches.before_hooks(batch)
                self._rng_before_hooks = rng.capture(trainer.strategy.root_device)
        return convert(batch)

    def _around_batch_start(self, hook: Callable[..., None], *args: object) -> None:
        """This is the last hook ahead of the step. Earlier ones may draw random numbers."""
        hook(*args)
        if len(self._rng_states) < len(self._counters):
            self._rng_states.append(rng.capture(self._trainer.strategy.root_device))
            if self._rng_before_hooks and (kept := self._loaded_batches.after_hooks()):
                self._loaded.append(_Loaded(kept[0], self._rng_before_hooks))

    # Replaying.

    def _script(self, callbacks: Sequence["Callback"]) -> ReplayScript:
        return ReplayScript(
            self._run,
            self._rng_states,
            self._trainer.strategy.root_device,
            quiet=partial(self._quiet, callbacks),
            with_callbacks=self._with_callbacks,
            preparations=self._preparations,
            context=self._context,
        )

    def _with_callbacks(self) -> ReplayScript | None:
        callbacks = user_hooks.callbacks_with(self._trainer, user_hooks.IN_STEP)
        return self._script(callbacks) if callbacks else None

    def _preparations(self) -> list[Preparation]:
        """Most `on_train_batch_start` hooks leave the batch alone, so they are tried last."""
        starters = user_hooks.callbacks_with(self._trainer, user_hooks.BATCH_START)
        return [self._transfer, partial(self._transfer_and_start, starters)]

    def _context(self, position: int) -> tuple[int, torch.dtype | None]:
        return self._counters[position][0], _AUTOCAST.get(self._trainer.precision)

    def _transfer(self, position: int, batch: object) -> object:
        self._counters[position][1]()
        rng.restore(self._loaded[position].rng_state, self._trainer.strategy.root_device)
        return self._internals.transfer(batch)

    def _transfer_and_start(
        self, callbacks: Sequence["Callback"], position: int, batch: Any
    ) -> object:
        module = self._trainer.lightning_module
        index = self._counters[position][0]
        batch = self._transfer(position, batch)
        for callback in callbacks:
            callback.on_train_batch_start(self._trainer, module, batch, index)
        module.on_train_batch_start(batch, index)
        return batch

    def _run(self, position: int, batch: object) -> object:
        index, restore_counters = self._counters[position]
        restore_counters()  # the step may depend on `global_step`
        return self._internals.optimize(batch, index)

    @contextmanager
    def _quiet(self, callbacks: Sequence["Callback"]) -> Iterator[None]:
        """A block in which only `callbacks` are called, and nothing is logged or counted."""
        trainer = self._trainer
        may_run = user_hooks.callbacks_with(trainer, user_hooks.IN_STEP + user_hooks.BATCH_START)
        with ExitStack() as undo:
            undo.callback(self._internals.save_counters())
            for owner in filter(None, (*may_run, user_hooks.datamodule(trainer))):
                undo.callback(SavedInstanceDict(owner).restore)
            patches = undo.enter_context(Patches())
            patches.replace(trainer, _compat.CALLBACKS, list(callbacks))
            patches.replace(trainer, _compat.PROFILER, _NoProfiler())
            patches.wrap(trainer.lightning_module, _compat.MODULE_LOG, _do_nothing)
            for callback in may_run:
                patches.replace(callback, _compat.CALLBACK_LOG, _do_nothing)
            for logger in trainer.loggers:
                patches.wrap(logger, _compat.LOG_METRICS, _do_nothing)
            self._replaying = True
            undo.callback(setattr, self, "_replaying", False)
            yield


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


class _NoProfiler:
    """A replay ends in mid-step, which would leave a real profiler's timers running."""

    start = _do_nothing
    stop = _do_nothing
    profile = nullcontext
