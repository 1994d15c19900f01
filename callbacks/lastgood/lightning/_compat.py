"""Every private attribute of Lightning that this package touches."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lastgood.runtime.patching import Patches

# The methods of `ModelCheckpoint` that change its fields, save, and then delete an older file.
SAVE_METHODS = ("_save_topk_checkpoint", "_save_last_checkpoint", "on_exception")
SAVE_ONE = "_save_checkpoint"
STEP_VALUE = "_forward_cache"

Around = Callable[..., Any]


class FitLoopInternals:
    """A Trainer's fit loop, in this package's terms."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        loops = self._epoch, self._epoch.automatic_optimization, self._epoch.manual_optimization
        self._counters = [vars(counter) for loop in loops for counter in _dataclasses_in(loop)]

    def wrap(self, patches: Patches, **arounds: Around) -> None:
        places = {
            "batch": (self._epoch, "advance"),
            "after_batch": (self._epoch, "on_advance_end"),
            "schedulers": (self._epoch, "update_lr_schedulers"),
            "epoch_start": (self._fit, "on_advance_start"),
            "epoch_reset": (self._epoch, "reset"),
            "first_batch": (self._epoch, "on_run_start"),
            "new_loader": (self._fit, "_load_combined_loader_states"),
            "restore": (self._trainer._checkpoint_connector, "_restore_modules_and_callbacks"),
        }
        for name, around in arounds.items():
            patches.wrap(*places[name], around)

    def dump_checkpoint(self) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self._trainer._checkpoint_connector.dump_checkpoint(False)
        return checkpoint

    @property
    def accumulating(self) -> bool:
        """SWA's last epoch, which only feeds BatchNorm, looks like one long window but is none."""
        return bool(self._epoch._should_accumulate()) and not self._fit._skip_backward

    @property
    def stopping_mid_epoch(self) -> bool:
        return bool(self._epoch.done) and not self._epoch._num_ready_batches_reached()

    @property
    def epoch_complete(self) -> bool:
        progress = self._fit.epoch_progress.total
        return bool(progress.ready == progress.completed)

    @property
    def batches_used(self) -> int:
        return int(self._epoch.batch_progress.current.ready)

    @property
    def logger_step(self) -> int:
        return int(self._epoch._batches_that_stepped)

    @property
    def results(self) -> Any:
        """What `self.log` has gathered in this training epoch: a dict of torchmetrics metrics."""
        return self._epoch._results

    @property
    def reloaded_in_epoch(self) -> float:
        return float(self._fit._last_train_dl_reload_epoch)

    @reloaded_in_epoch.setter
    def reloaded_in_epoch(self, epoch: float) -> None:
        self._fit._last_train_dl_reload_epoch = epoch

    @property
    def loaders(self) -> list[Any]:
        return list(getattr(self._fit._combined_loader, "flattened", ()))

    @property
    def fetcher(self) -> Any:
        return self._fit._data_fetcher

    @property
    def iterator(self) -> object:
        """A new object each time the loaders are started."""
        return self._fit._combined_loader._iterator

    def stop_workers(self) -> None:
        self._fit._combined_loader.reset()

    def counts(self) -> Callable[[], None]:
        """Returns a function that puts the loop's counters back to where they are now."""
        held = [*map(dict.copy, self._counters)]

        def rewind() -> None:
            for counter, values in zip(self._counters, held, strict=True):
                counter.update(values)

        return rewind

    @property
    def draws_own_batches(self) -> bool:
        """Whether `training_step` takes `dataloader_iter`."""
        return not hasattr(self.fetcher, "batches")

    def optimize(self, batch: Any, index: int) -> None:
        """One batch's `training_step`, backward pass and update, without the loop around them."""
        kwargs = self._epoch._build_kwargs(OrderedDict(), batch, index)
        if self._trainer.lightning_module.automatic_optimization:
            self._epoch.automatic_optimization.run(self._trainer.optimizers[0], index, kwargs)
        else:
            self._epoch.manual_optimization.run(kwargs)

    def forget_restart(self) -> None:
        """Lightning's guesses about where a checkpoint was taken skip or repeat parts of a run."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def finish_batch(self) -> None:
        """Runs what follows a batch: validation if it is due, and plateau schedulers."""
        self._epoch.on_advance_end(self.fetcher)

    def finish_epoch(self) -> None:
        if self._epoch._num_ready_batches_reached():
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def complete_counters(checkpoint: dict[str, Any], stage: str) -> None:
    """Counts the batch or the epoch that a checkpoint was saved at the end of as done."""
    loop = checkpoint["loops"]["fit_loop"]
    progress = loop["epoch_progress" if stage == "epoch" else "epoch_loop.batch_progress"]
    for counter in (progress["total"], progress["current"]):
        counter["completed"] = counter["processed"]
    if stage == "validated":
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1


def set_loader_states(checkpoint: dict[str, Any], states: list[Any]) -> None:
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states


def loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    return list(checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", []))


@contextmanager
def sharded_checkpoints(strategy: Any) -> Iterator[None]:
    wanted = {"_save_distributed_checkpoint": True, "_state_dict_type": "sharded"}
    before = {name: vars(strategy)[name] for name in wanted if name in vars(strategy)}
    vars(strategy).update({name: wanted[name] for name in before})
    try:
        yield
    finally:
        vars(strategy).update(before)


def after_pending_saves(io: Any, action: Callable[[], None]) -> None:
    """With `AsyncCheckpointIO`, runs `action` once its queued saves are done, and all succeeded."""
    if getattr(io, "_executor", None) is None:
        action()
    else:
        io._executor.submit(lambda: None if io._error else action())


def _dataclasses_in(owner: Any) -> Iterator[Any]:
    for value in vars(owner).values():
        if dataclasses.is_dataclass(value):
            yield value
            yield from _dataclasses_in(value)
