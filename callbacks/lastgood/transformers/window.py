"""Records an accumulation window, so that a diagnosis or a probe can run it again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from transformers import Trainer

from lastgood.core.batch import Draw
from lastgood.runtime.patching import Patches
from lastgood.torch import rng
from lastgood.torch.batch import TorchBatch
from lastgood.torch.replay.runner import ReplayScript
from lastgood.torch.rng import RngState
from lastgood.torch.samples import SampleTracker
from lastgood.transformers import _compat

T = TypeVar("T")
Window = tuple[list[Any], Any]  # the micro-batches, and the count of their labels


class _MicroBatch(NamedTuple):
    """One call to `training_step`. A mapping is kept as a dict, which any `torch.load` opens."""

    training_step: Callable[..., Any]
    model: nn.Module
    inputs: Any
    kind: type
    items: Any
    rng_state: RngState
    draw: Draw | None


class WindowRecorder:
    """Keeps each micro-batch of a step, with its samples and the random state that it met."""

    def __init__(self, trainer: Trainer, samples: SampleTracker) -> None:
        self._trainer = trainer
        self._samples = samples
        self._draws: list[tuple[object, Draw | None]] = []
        self._calls: list[_MicroBatch] = []
        self._recounted: Any = None
        self._length = 0

    def follow(self, loader: T) -> T:
        """Call before the Trainer iterates a loader. It drops any column of indices."""
        self._samples.follow(loader)
        return loader

    def clear(self) -> None:
        self._calls = []
        self._draws = []

    def fetch_window(
        self, fetch: Callable[[Iterator[Any]], Window], batches: Iterator[Any]
    ) -> Window:
        """Calls `fetch`, and notes what each batch that it takes was made of."""

        def note(batch: object) -> object:
            self._draws.append((batch, self._samples.latest()))
            return batch

        self.clear()
        window = fetch(map(note, batches))
        self._length = len(window[0])
        return window

    def add(
        self, training_step: Callable[..., Any], model: nn.Module, inputs: Any, items: Any
    ) -> None:
        kept = dict(inputs) if isinstance(inputs, Mapping) else inputs
        state = rng.capture(self._trainer.args.device)
        draw = next((draw for batch, draw in self._draws if batch is inputs), None)
        self._calls.append(
            _MicroBatch(training_step, model, kept, type(inputs), items, state, draw)
        )

    def recording(self) -> tuple[TorchBatch, ReplayScript]:
        calls = self._calls
        states = [call.rng_state for call in calls]
        script = ReplayScript(
            self._run, states, self._trainer.args.device, quiet=self._quiet, begin=self._recount
        )
        return TorchBatch([call.inputs for call in calls], [call.draw for call in calls]), script

    def _recount(self, micro_batches: Sequence[Any]) -> None:
        """Other rows, or the batch of another step, have another count of labels."""
        self._recounted = None
        if self._calls[0].items is None or len(self._calls) < self._length:
            return
        recorded = _compat.count_items(self._trainer, [call.inputs for call in self._calls])
        given = _compat.count_items(self._trainer, micro_batches)
        if given is not None and torch.as_tensor(given != recorded).any():
            self._recounted = given

    def _run(self, position: int, inputs: Any) -> Any:
        trainer = self._trainer
        call = self._calls[position]
        items = call.items if self._recounted is None else self._recounted
        is_last = position == self._length - 1
        _compat.set_sync_gradients(trainer, is_last)
        given = call.kind(inputs) if isinstance(inputs, Mapping) else inputs
        loss = call.training_step(call.model, given, items)
        if is_last:
            _compat.clip_gradients(trainer, call.model)
            assert trainer.optimizer is not None
            trainer.optimizer.step()
        return loss

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        trainer = self._trainer
        sync = trainer.accelerator.sync_gradients
        try:
            with Patches() as patches:
                patches.wrap(trainer, _compat.LOG, lambda *args, **kwargs: None)
                yield
        finally:
            _compat.set_sync_gradients(trainer, sync)
