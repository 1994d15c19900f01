"""Records an accumulation window under the Trainer, so that it can be run again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from lastgood.core.batch import Draw
from lastgood.runtime.patching import Patches
from lastgood.torch.inventory import TorchInventory
from lastgood.torch.window import RecordedCall, TorchWindow
from lastgood.transformers import _compat


class TrainerWindow(TorchWindow):
    """Each call is one to `training_step`, and the last goes on to the update.

    Args:
        fetched: The micro-batches that the Trainer has drawn for it, each with its samples.
    """

    def __init__(
        self,
        inventory: TorchInventory,
        trainer: Trainer,
        fetched: Sequence[tuple[object, Draw | None]],
        length: int,
    ) -> None:
        super().__init__(inventory, trainer.args.device)
        self._trainer = trainer
        self._fetched = fetched
        self._length = length
        self._counts_labels = False
        self._recounted: Any = None

    def describe_call(
        self, training_step: Callable[..., Any], model: nn.Module, inputs: Any, items: Any
    ) -> RecordedCall:
        """A mapping is kept as a dict, which any `torch.load` opens."""
        self._counts_labels = items is not None
        is_last = len(self.calls) == self._length - 1
        run = partial(self._run, training_step, model, type(inputs), items, is_last)
        kept = dict(inputs) if isinstance(inputs, Mapping) else inputs
        draw = next((draw for batch, draw in self._fetched if batch is inputs), None)
        roots = [("trainer", self._trainer)]
        return RecordedCall(run, kept, "training_step", roots.copy, draw)

    def before_calls(self, micro_batches: Sequence[Any]) -> None:
        """Other rows, or the batch of another step, have another count of labels."""
        self._recounted = None
        if not self._counts_labels or len(self.calls) < self._length:
            return
        recorded = _compat.count_items(self._trainer, self.batch.micro_batches)
        given = _compat.count_items(self._trainer, micro_batches)
        if given is not None and torch.as_tensor(given != recorded).any():
            self._recounted = given

    def before_last_call_again(self) -> None:
        _compat.set_sync_gradients(self._trainer, len(self.calls) == self._length)

    @contextmanager
    def quiet(self) -> Iterator[None]:
        with Patches() as patches:
            patches.wrap(self._trainer, _compat.LOG, lambda *args, **kwargs: None)
            yield

    def _run(
        self,
        training_step: Callable[..., Any],
        model: nn.Module,
        kind: type,
        items: Any,
        is_last: bool,
        inputs: Any,
    ) -> Any:
        trainer = self._trainer
        _compat.set_sync_gradients(trainer, is_last)
        given = kind(inputs) if isinstance(inputs, Mapping) else inputs
        loss = training_step(model, given, items if self._recounted is None else self._recounted)
        if is_last:
            if (trainer.args.max_grad_norm or 0) > 0:
                trainer.accelerator.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
            assert trainer.optimizer is not None
            trainer.optimizer.step()
        return loss
