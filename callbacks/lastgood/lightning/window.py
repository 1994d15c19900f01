"""Records an accumulation window under Lightning, so that it can be run again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lastgood.core.batch import Draw
from lastgood.lightning import _compat, setups, user_hooks
from lastgood.lightning._compat import FitLoopInternals
from lastgood.lightning.user_hooks import Loaded
from lastgood.runtime.patching import Patches
from lastgood.torch import rng
from lastgood.torch.batch import TorchBatch
from lastgood.torch.inventory import TorchInventory
from lastgood.torch.window import Preparation, RecordedCall, TorchWindow

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class LightningWindow(TorchWindow):
    """Each call is a micro-batch's `training_step`, backward pass and update."""

    def __init__(
        self, inventory: TorchInventory, trainer: "Trainer", internals: FitLoopInternals
    ) -> None:
        super().__init__(inventory, trainer.strategy.root_device)
        self._trainer = trainer
        self._internals = internals
        self._loaded: list[Loaded | None] = []
        self._counters: list[Callable[[], None]] = []
        self._included: Sequence[int] = ()  # the callbacks whose hooks a rerun calls
        self._loggers = list(trainer.loggers)  # in a rerun, one with a thread is behind a fence
        if setups.flattens_weights(trainer.strategy):
            self.obstacle = "steps are not replayed under FSDPStrategy"
        elif internals.draws_own_batches:
            self.obstacle = "training_step draws its own batches, so a replay would draw more"

    def describe_call(
        self, batch: object, index: int, draw: Draw | None, loaded: Loaded | None
    ) -> RecordedCall:
        self._loaded.append(loaded)
        self._counters.append(self._internals.save_counters())
        run = partial(_optimize, self._internals, self._counters[-1], index)
        roots = partial(_compat.reachable_state, self._trainer)
        autocast = _AUTOCAST.get(self._trainer.precision)
        return RecordedCall(
            run, batch, "training_step", roots, draw, batch_idx=index, autocast=autocast
        )

    @property
    def batch(self) -> TorchBatch:
        batch = super().batch
        if self._loaded and all(self._loaded):
            batch.source = TorchBatch([x.batch for x in self._loaded if x], batch.draws)
        return batch

    def before_last_call_again(self) -> None:
        self._counters[-1]()

    def include_callbacks(self) -> bool:
        self._included = user_hooks.callbacks_with(self._trainer, user_hooks.IN_STEP)
        return bool(self._included)

    def preparations(self) -> list[Preparation]:
        """Most `on_train_batch_start` hooks leave the batch alone, so they are tried last."""
        starters = user_hooks.callbacks_with(self._trainer, user_hooks.BATCH_START)
        return [self._transfer, partial(self._transfer_and_start, starters)]

    @contextmanager
    def quiet(self) -> Iterator[None]:
        trainer = self._trainer
        callbacks = [
            callback if place in self._included else _MutedCallback(callback)
            for place, callback in enumerate(_compat.callbacks(trainer))
        ]
        with ExitStack() as undo:
            undo.callback(self._internals.save_counters())
            patches = undo.enter_context(Patches())
            patches.replace(trainer, _compat.CALLBACKS, callbacks)
            patches.replace(trainer, _compat.PROFILER, _NoProfiler())
            patches.replace(trainer, _compat.BAREBONES, True)
            for logger in self._loggers:
                patches.wrap(logger, _compat.LOG_METRICS, _do_nothing)
            yield

    def _transfer(self, position: int, batch: object) -> object:
        loaded = self._loaded[position]
        assert loaded is not None
        self._counters[position]()
        rng.restore(loaded.rng_state, self.device)
        return self._internals.transfer(batch)

    def _transfer_and_start(self, starters: Sequence[int], position: int, batch: Any) -> object:
        module = self._trainer.lightning_module
        index = self.calls[position].batch_idx or 0
        batch = self._transfer(position, batch)
        for place in starters:
            callback = _compat.callbacks(self._trainer)[place]
            callback.on_train_batch_start(self._trainer, module, batch, index)
        module.on_train_batch_start(batch, index)
        return batch


def _optimize(
    internals: FitLoopInternals, restore_counters: Callable[[], None], index: int, batch: object
) -> object:
    restore_counters()  # the step may depend on `global_step`
    return internals.optimize(batch, index)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


class _MutedCallback:
    """Passes for a callback, which the step may look up, but lacks its hooks within a step."""

    __slots__ = ("_callback",)
    state_key = ""

    def __init__(self, callback: object) -> None:
        object.__setattr__(self, "_callback", callback)

    def __getattr__(self, name: str) -> Any:
        return _do_nothing if name in user_hooks.IN_STEP else getattr(self._callback, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._callback, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._callback.__class__


class _NoProfiler:
    """A rerun ends in mid-step, which would leave a real profiler's timers running."""

    start = _do_nothing
    stop = _do_nothing
    profile = nullcontext
