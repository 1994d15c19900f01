"""Records an accumulation window under Lightning, so that it can be run again.

The user's hooks around `training_step` can make a NaN too, so the batch from before them is kept.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastgood.core.batch import SMALL_BYTES, Draw
from lastgood.lightning import _compat
from lastgood.lightning._compat import FitLoopInternals
from lastgood.runtime.patching import Patches
from lastgood.torch import _compat as torch_compat
from lastgood.torch import rng, tree
from lastgood.torch.batch import TorchBatch
from lastgood.torch.inventory import TorchInventory
from lastgood.torch.rng import RngState
from lastgood.torch.samples import SampleTracker
from lastgood.torch.window import Preparation, RecordedCall, TorchWindow

_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_BATCH_START = ("on_train_batch_start",)
_IN_STEP = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class _Loaded(NamedTuple):
    """A micro-batch as its loader gave it, and the random state that the hooks then met."""

    batch: object
    rng_state: RngState


class _WatchedBatch(NamedTuple):
    """A batch while the hooks have it, with what shows whether they write into it."""

    loaded: _Loaded
    is_copy: bool
    tensors: list[Tensor]
    versions: list[int | None]


class BatchSources:
    """Keeps what only a diagnosis needs of each batch: its samples, and itself before the hooks.

    A large batch is copied only if hooks write into it.
    """

    def __init__(self, internals: FitLoopInternals, patches: Patches) -> None:
        self._internals = internals
        self._samples = SampleTracker(patches)
        self._hooks_write: bool | None = None  # None until they have had a batch
        self._draw: Draw | None = None
        self._kept: _WatchedBatch | None = None

    def follow_loader(self) -> None:
        """Call ahead of the loaders' start. A batch from several has no indices."""
        loaders = self._internals.loaders
        self._samples.follow(loaders[0] if len(loaders) == 1 else None)

    def before_hooks(self, batch: object) -> None:
        """Call as the first thing that happens to a training batch."""
        if self._internals.draws_own_batches:
            return
        self._draw = self._samples.latest(len(self._internals.prefetched))
        if not self._hooks_may_spoil:
            return
        with suppress(Exception):  # a batch can be any object
            tensors = [tensor for _, tensor in tree.leaves(batch, tree.is_tensor)]
            whole = TorchBatch([batch])
            copies = self._hooks_write is not False or whole.nbytes() <= SMALL_BYTES
            kept = (whole.copy({}) if copies else whole.alias()).micro_batches[0]
            loaded = _Loaded(kept, rng.capture(self._internals.trainer.strategy.root_device))
            self._kept = _WatchedBatch(loaded, copies, tensors, torch_compat.versions(tensors))

    def after_hooks(self) -> tuple[Draw | None, _Loaded | None]:
        """What `before_hooks` has kept, as far as that is still there."""
        kept, self._kept = self._kept, None
        if kept is None:
            return self._draw, None
        written = torch_compat.versions(kept.tensors) != kept.versions
        self._hooks_write = self._hooks_write or written
        return self._draw, kept.loaded if kept.is_copy or not written else None

    @cached_property
    def _hooks_may_spoil(self) -> bool:
        """Whether anything between the loader and `training_step` could make a NaN or Inf."""
        trainer = self._internals.trainer
        return (
            trainer.precision == "16-true"
            or _compat.overrides(trainer.lightning_module, _TRANSFER + _BATCH_START)
            or _compat.overrides(_compat.datamodule(trainer), _TRANSFER)
            or bool(_callbacks_with(self._internals, _BATCH_START))
        )


class LightningWindow(TorchWindow):
    """Each call is a micro-batch's `training_step`, backward pass and update."""

    def __init__(self, inventory: TorchInventory, internals: FitLoopInternals) -> None:
        trainer = self._trainer = internals.trainer
        super().__init__(inventory, trainer.strategy.root_device)
        self._internals = internals
        self._loaded: list[_Loaded | None] = []
        self._counters: list[Callable[[], None]] = []
        self._included: Sequence[int] = ()  # the callbacks whose hooks a rerun calls
        self._loggers = list(trainer.loggers)  # in a rerun, one with a thread is behind a fence
        if "FSDPStrategy" in _compat.class_names(trainer.strategy):
            self.obstacle = "steps are not replayed under FSDPStrategy"
        elif internals.draws_own_batches:
            self.obstacle = "training_step draws its own batches, so a replay would draw more"

    def describe_call(self, batch: Any, index: int, sources: BatchSources | None) -> RecordedCall:
        draw, loaded = sources.after_hooks() if sources else (None, None)
        self._loaded.append(loaded)
        self._counters.append(self._internals.save_counters())
        run = partial(self._internals.optimize, self._counters[-1], index)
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
        self._included = _callbacks_with(self._internals, _IN_STEP)
        return bool(self._included)

    def preparations(self) -> list[Preparation]:
        """Most `on_train_batch_start` hooks leave the batch alone, so they are tried last."""
        starters = _callbacks_with(self._internals, _BATCH_START)
        return [self._transfer, partial(self._transfer_and_start, starters)]

    @contextmanager
    def quiet(self) -> Iterator[None]:
        trainer = self._trainer
        callbacks = [
            callback if place in self._included else _MutedCallback(callback)
            for place, callback in enumerate(_compat.callbacks(trainer))
        ]
        with Patches() as patches:
            patches.defer(self._internals.save_counters())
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


def _callbacks_with(internals: FitLoopInternals, hooks: tuple[str, ...]) -> list[int]:
    """Their places in the Trainer's list, where a rerun may find stand-ins."""
    callbacks = _compat.callbacks(internals.trainer)
    return [place for place, callback in enumerate(callbacks) if _compat.overrides(callback, hooks)]


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


class _MutedCallback:
    """Passes for a callback, which the step may look up, but lacks its hooks within a step."""

    __slots__ = ("_callback",)
    state_key = ""

    def __init__(self, callback: object) -> None:
        object.__setattr__(self, "_callback", callback)

    def __getattr__(self, name: str) -> Any:
        return _do_nothing if name in _IN_STEP else getattr(self._callback, name)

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
