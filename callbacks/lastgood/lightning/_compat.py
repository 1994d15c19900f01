"""All that this package uses of Lightning's internals.

That is whatever Lightning does not document, whether or not its name begins with an underscore:
the loops, the data fetcher, the logged results, and the loops' part of a checkpoint.
"""

import dataclasses
import inspect
import signal
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lastgood.core import extras
from lastgood.runtime.patching import Around, Patches, PatchPoint, require_patch_points
from lastgood.runtime.walk import Roots
from lastgood.storage.schema import ResumeStage

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.plugins import CheckpointIO
    from lightning.pytorch.strategies import Strategy

# What is patched during `fit`.
# Lightning has chosen its checkpoint before the first hook.
RESTORE = PatchPoint("_CheckpointConnector", "_restore_modules_and_callbacks")
# No hook runs as the loaders start, behind `on_train_start`, or before a batch is drawn.
LOADERS_MADE = PatchPoint("_FitLoop", "_load_combined_loader_states")
EPOCH_START = PatchPoint("_FitLoop", "on_advance_start")
EPOCH_RESET = PatchPoint("_TrainingEpochLoop", "reset")
FIRST_BATCH = PatchPoint("_TrainingEpochLoop", "on_run_start")
BATCH = PatchPoint("_TrainingEpochLoop", "advance")
# No hook lies between the update and the schedulers.
SCHEDULERS = PatchPoint("_TrainingEpochLoop", "update_lr_schedulers")
# `on_exception` cannot go on with the run.
AUTOMATIC_STEP = PatchPoint("_AutomaticOptimization", "run")
MANUAL_STEP = PatchPoint("_ManualOptimization", "run")
# An epoch's logged sum exists only from its first `self.log`.
UPDATE_RESULTS = PatchPoint("_ResultCollection", "update_metrics")
# Sharded strategies load with no `CheckpointIO`.
STRATEGY_LOAD = PatchPoint("Strategy", "load_checkpoint")
# Callbacks see a batch only after the transfer hooks.
CONVERT_INPUT = PatchPoint("Precision", "convert_input")

# During a rerun.
CALLBACKS = PatchPoint("Trainer", "callbacks")
PROFILER = PatchPoint("Trainer", "profiler")
BAREBONES = PatchPoint("Trainer", "barebones")  # which turns `self.log` off
LOG_METRICS = PatchPoint("Logger", "log_metrics")

# While the guard saves shards.
SAVES_SHARDS = PatchPoint("ModelParallelStrategy", "_save_distributed_checkpoint")
STATE_DICT_TYPE = PatchPoint("FSDPStrategy", "_state_dict_type")

# For good, since a Trainer also saves after `fit`.
# `on_save_checkpoint` misses weights-only saves, and a `CheckpointIO` runs on rank 0 alone.
STRATEGY_SAVE = PatchPoint("Strategy", "save_checkpoint")
STRATEGY_REMOVE = PatchPoint("Strategy", "remove_checkpoint")
# The plugin inside an `AsyncCheckpointIO` cannot be exchanged.
IO_SAVE = PatchPoint("TorchCheckpointIO", "save_checkpoint")
# A hook cannot tell whether all ranks are saving.
CALLBACK_SAVE = PatchPoint("ModelCheckpoint", "_save_checkpoint")
# These change the callback's fields, save, and then delete an older file.
SAVE_TOP_K = PatchPoint("ModelCheckpoint", "_save_topk_checkpoint")
SAVE_LAST = PatchPoint("ModelCheckpoint", "_save_last_checkpoint")
SAVE_ON_EXCEPTION = PatchPoint("ModelCheckpoint", "on_exception")

_NOT_THE_USERS = ("lightning", "pytorch_lightning", "lastgood")
_LOG_ARGUMENTS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")


def require_patchable(trainer: "Trainer") -> None:
    """Raises if this version of Lightning lacks any of the above."""
    strategy = trainer.strategy
    owners = [trainer, strategy, strategy.precision_plugin]
    owners += [*_loop_objects(trainer).values(), *trainer.checkpoint_callbacks, *trainer.loggers]
    require_patch_points(globals(), [*owners, default_checkpoint_io(strategy)])


def _loop_objects(trainer: "Trainer") -> dict[str, object]:
    epoch = trainer.fit_loop.epoch_loop
    return {
        "_CheckpointConnector": trainer._checkpoint_connector,
        "_FitLoop": trainer.fit_loop,
        "_TrainingEpochLoop": epoch,
        "_AutomaticOptimization": epoch.automatic_optimization,
        "_ManualOptimization": epoch.manual_optimization,
        "_ResultCollection": epoch._results,
    }


class FitLoopInternals:
    """A Trainer's fit loop, in this package's terms."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        loops = (self._epoch, self._epoch.automatic_optimization, self._epoch.manual_optimization)
        self._counters = [vars(counter) for loop in loops for counter in _dataclasses_in(loop)]

    def wrap(self, patches: Patches, point: PatchPoint, around: Around) -> None:
        """Patches a method of one of the loop's own objects."""
        patches.wrap(_loop_objects(self.trainer)[point.owner], point, around)

    def dump_checkpoint(self) -> dict[str, Any]:
        return self.trainer._checkpoint_connector.dump_checkpoint(False)

    @property
    def loaded_checkpoint(self) -> dict[str, Any]:
        """The one that is being resumed, if any. Its loops are restored last."""
        return self.trainer._checkpoint_connector._loaded_checkpoint

    # Progress.

    @property
    def accumulating(self) -> bool:
        """SWA's last epoch, which only feeds BatchNorm, looks like one long window but is none."""
        return self._epoch._should_accumulate() and not self.skips_backward

    @property
    def skips_backward(self) -> bool:
        return self._fit._skip_backward

    @property
    def stopping_mid_epoch(self) -> bool:
        return self.ends_epoch and not self._epoch._num_ready_batches_reached()

    @property
    def epoch_complete(self) -> bool:
        progress = self._fit.epoch_progress.total
        return progress.ready == progress.completed

    @property
    def batches_used(self) -> int:
        return self._epoch.batch_progress.current.ready

    @property
    def logger_step(self) -> int:
        return self._epoch._batches_that_stepped

    @property
    def ends_epoch(self) -> bool:
        """Whether no batch follows this one, though the data may have more."""
        return bool(self._epoch.done)

    @property
    def validation_is_due(self) -> bool:
        return bool(self._epoch._should_check_val_fx(self._fetcher))

    @property
    def in_epoch_end_hooks(self) -> bool:
        progress: Any = self._fit.epoch_progress.total
        return progress.processed > progress.completed

    @property
    def in_batch_end_hooks(self) -> bool:
        progress: Any = self._epoch.batch_progress.total
        return progress.processed > progress.completed

    def save_counters(self) -> Callable[[], None]:
        """Returns a function that puts the loop's counters back to where they are now."""
        saved = [*map(dict.copy, self._counters)]

        def restore() -> None:
            for counter, values in zip(self._counters, saved, strict=True):
                counter.update(values)

        return restore

    def forget_restart(self) -> None:
        """Lightning's guesses about where a checkpoint was taken skip or repeat parts of a run."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            if hasattr(loop, "on_iteration_done"):  # since Lightning 2.5
                loop.on_iteration_done()
            else:
                loop._restarting = False

    # Parts of the loop, run by themselves.

    def transfer(self, batch: object) -> object:
        """What the precision plugin and the three transfer hooks make of a loader's batch."""
        trainer = self.trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def optimize(self, restore_counters: Callable[[], None], index: int, batch: object) -> object:
        """One batch's `training_step`, backward pass and update, without the loop around them."""
        restore_counters()  # the step may depend on `global_step`
        kwargs = self._epoch._build_kwargs(OrderedDict(), batch, index)
        if self.trainer.lightning_module.automatic_optimization:
            return self._epoch.automatic_optimization.run(self.trainer.optimizers[0], index, kwargs)
        # Lightning turns DDP's sync on behind each call, also where a rerun has turned it off.
        wrapper = vars(self.trainer.model)
        sync = {key: wrapper[key] for key in wrapper.keys() & {"require_backward_grad_sync"}}
        try:
            return self._epoch.manual_optimization.run(kwargs)
        finally:
            wrapper.update(sync)

    def finish_optimization(self) -> None:
        """Does the bookkeeping that an error has cut short, so that the step counts as made."""
        self.trainer.lightning_module._current_fx_name = None
        manual = self._epoch.manual_optimization
        manual.on_run_end()
        if manual.optim_step_progress.total.ready > manual.optim_step_progress.total.completed:
            manual._on_after_step()
        progress = self._epoch.automatic_optimization.optim_progress.optimizer.step
        if progress.total.ready > progress.total.completed:
            progress.increment_completed()

    def count_batch_as_processed(self) -> None:
        self._epoch.batch_progress.increment_processed()

    def finish_batch(self) -> None:
        """Runs what follows a batch: validation if it is due, and plateau schedulers."""
        self._epoch.on_advance_end(self._fetcher)

    def finish_validated_batch(self) -> None:
        self._epoch.update_lr_schedulers("step", update_plateau_schedulers=True)
        self._epoch._batches_that_stepped += not self._epoch._should_accumulate()

    def make_up_for_epoch_start(self) -> None:
        """Calls `on_train_epoch_start`, which a resumed epoch lacks since Lightning 2.5."""
        if getattr(self._fit, "restarted_mid_epoch", False):
            package = type(self.trainer._checkpoint_connector).__module__.partition(".trainer")[0]
            call = sys.modules[f"{package}.trainer.call"]
            call._call_callback_hooks(self.trainer, "on_train_epoch_start")
            call._call_lightning_module_hook(self.trainer, "on_train_epoch_start")

    def finish_epoch(self) -> None:
        if self._epoch._num_ready_batches_reached():
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    # The data.

    @property
    def loaders(self) -> list[Any]:
        return list(getattr(self._fit._combined_loader, "flattened", ()))

    @property
    def loaders_iterator(self) -> object:
        """A new object each time the loaders are started."""
        return getattr(self._fit._combined_loader, "_iterator", None)

    @property
    def loaders_made_in_epoch(self) -> float:
        return self._fit._last_train_dl_reload_epoch

    @loaders_made_in_epoch.setter
    def loaders_made_in_epoch(self, epoch: float) -> None:
        self._fit._last_train_dl_reload_epoch = epoch

    @property
    def draws_own_batches(self) -> bool:
        """Whether `training_step` takes `dataloader_iter`."""
        return not hasattr(self._fetcher, "batches")

    @property
    def data_has_length(self) -> bool:
        return self._fetcher.length is not None

    @property
    def prefetched(self) -> list[Any]:
        """The batches that have been read ahead. Data with no length is read one ahead."""
        return list(getattr(self._fetcher, "batches", ()))

    @prefetched.setter
    def prefetched(self, batches: list[Any]) -> None:
        self._fetcher.batches = batches

    def stop_workers(self) -> None:
        if self._fit._combined_loader:
            self._fit._combined_loader.reset()

    def restart_loaders(self) -> None:
        iter(self._fetcher)

    def count_from_epoch_start(self) -> None:
        """Takes loaders that are started, and that the loop has not read, as being at batch 0."""
        self._fetcher.fetched = len(self._fetcher.batches)

    def fetch(self) -> tuple[Any, ...] | None:
        """A tuple that begins with the next batch. None at the end of the data."""
        return next(self._fetcher, None)

    def continue_loaders(self, prefetched: list[Any] | None) -> None:
        """Starts loaders from their own loaded state, which is past the `prefetched` batches."""
        fetcher = self._fetcher
        if prefetched is None:
            iter(fetcher)
            fetcher.fetched += self.batches_used
            return
        ahead = fetcher.prefetch_batches
        fetcher.prefetch_batches = 0
        iter(fetcher)
        fetcher.prefetch_batches = ahead
        fetcher.batches = prefetched
        fetcher.fetched = self.batches_used + len(prefetched)
        if fetcher.length is None and self.batches_used:
            fetcher.done = not prefetched

    @property
    def _fetcher(self) -> Any:
        return self._fit._data_fetcher

    # What `self.log` has gathered in this training epoch. Each entry is a torchmetrics metric.

    @property
    def results(self) -> dict[str, nn.Module]:
        return self._epoch._results

    def save_result_flags(self) -> Callable[[], None]:
        """Returns a function that restores the entries as they are now, but for their sums."""
        results = self._epoch._results
        saved = {key: (entry.has_reset, entry._forward_cache) for key, entry in results.items()}

        def restore() -> None:
            for key, entry in list(results.items()):
                if key in saved:
                    entry.has_reset, entry._forward_cache = saved[key]
                else:
                    del results[key]

        return restore

    def names_logged_on_step(self) -> list[str]:
        return list(self._epoch._results.metrics(on_step=True)["callback"])

    def epoch_log_calls(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """For each entry that the epoch's end will report: its key, and how it was logged."""
        for key, entry in self._epoch._results.items():
            meta = entry.meta
            if meta.on_epoch and not entry.has_reset:
                arguments = {name: getattr(meta, name) for name in _LOG_ARGUMENTS}
                arguments["reduce_fx"] = meta.reduce_fx.__name__
                arguments["sync_dist"] = meta.sync.should and meta.sync._group is None
                arguments["rank_zero_only"] = meta.sync.rank_zero_only
                yield key, arguments

    def log_again(self, arguments: dict[str, Any], value: Any) -> None:
        reduce = self.trainer.strategy.reduce
        self._epoch._results.log(value=value, sync_dist_fn=reduce, batch_size=1, **arguments)

    def epoch_means(self) -> Iterator[tuple[str, tuple[str, str], Tensor]]:
        """For each value that is averaged over the epoch: its key, its two names, and its mean."""
        for key, entry in self._epoch._results.items():
            if entry.is_tensor and entry.meta.on_epoch and not entry.has_reset:
                names = entry.meta.name, entry.meta.forked_name(False)
                yield key, names, entry.value / getattr(entry, "cumulated_batch_size", 1)


def class_names(value: object) -> list[str]:
    """Lightning has each class in two namespaces, so they are told by their names."""
    return [kind.__name__ for kind in type(value).__mro__]


def overrides(owner: object, hooks: tuple[str, ...]) -> bool:
    """Whether it has the user's own code for any of them."""
    methods = (getattr(owner, hook) for hook in hooks if hasattr(owner, hook))
    packages = (str(getattr(method, "__module__", "")).partition(".")[0] for method in methods)
    return any(package not in _NOT_THE_USERS for package in packages)


def module_attributes(module: nn.Module) -> set[str]:
    """The names of those that any `LightningModule` has."""
    bases = (kind for kind in reversed(type(module).__mro__) if kind.__name__ == "LightningModule")
    return set(vars(next(bases)()))


def callbacks(trainer: "Trainer") -> list["Callback"]:
    return trainer.callbacks  # type: ignore[attr-defined]


def datamodule(trainer: "Trainer") -> object:
    return getattr(trainer, "datamodule", None)


def reachable_state(trainer: "Trainer") -> Roots:
    """The Trainer leads to its callbacks and its data module, but not to its metrics."""
    names = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
    metrics = (
        (f"trainer.{name}", getattr(trainer._logger_connector, f"_{name}")) for name in names
    )
    return [("trainer", trainer), *metrics]


def is_tuning(trainer: "Trainer") -> bool:
    """Whether this `fit` is the Tuner's, which ends once its own trials are made."""
    return any(getattr(callback, "_early_exit", False) for callback in callbacks(trainer))


def is_out_of_time(trainer: "Trainer") -> bool:
    """Whether `max_time` is up. Its Timer is resumed too, and decides for itself."""
    timers = (callback for callback in callbacks(trainer) if "Timer" in class_names(callback))
    left = (timer.time_remaining() for timer in timers if hasattr(timer, "time_remaining"))
    return any(seconds is not None and seconds <= 0 for seconds in left)


# Signals.


def requeue_signal(trainer: "Trainer") -> int | None:
    """The one on which Lightning saves a checkpoint, and asks SLURM to start the job again."""
    environment = trainer._accelerator_connector.cluster_environment
    requeues = getattr(environment, "auto_requeue", False)
    return getattr(environment, "requeue_signal", None) if requeues else None


def local_sigterm_handler(trainer: "Trainer") -> Callable[[int, FrameType | None], None]:
    """Lightning's SIGTERM handler, for ranks that have agreed to stop.

    Its own sends the signal on to the other ranks and then broadcasts, so each would do that twice.
    """
    connector = trainer._signal_connector
    handlers = getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", None)
    handlers = handlers or [signal.getsignal(signal.SIGTERM)]
    others = [h for h in handlers if callable(h) and h != connector._sigterm_notifier_fn]

    def handle(number: int, frame: FrameType | None) -> None:
        connector.received_sigterm = True
        for handler in others:
            handler(number, frame)

    return handle


# A checkpoint's state of the loops.


def complete_counters(checkpoint: dict[str, Any], stage: ResumeStage) -> None:
    """Counts the batch or the epoch that a checkpoint was saved at the end of as done."""
    loop = checkpoint["loops"]["fit_loop"]
    progress = loop["epoch_progress" if stage == "epoch" else "epoch_loop.batch_progress"]
    for counter in (progress["total"], progress["current"]):
        counter["completed"] = counter["processed"]


def loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    return list(checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", []))


def set_loader_states(checkpoint: dict[str, Any], states: list[Any]) -> None:
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states


# Loading.


def runs_pickles(trainer: "Trainer", weights_only: bool | None) -> bool:
    """Whether Lightning loads any object from a checkpoint, given this argument to `fit`."""
    package = type(trainer._checkpoint_connector).__module__.partition(".")[0]
    if (2, 4) <= extras.release(package) < (2, 6):
        return True  # these always do, and have no argument for it
    return weights_only is False


def load_options(strategy: "Strategy", weights_only: bool) -> dict[str, bool]:
    """The keywords for the strategy's `load_checkpoint`, which has none before Lightning 2.6."""
    takes_it = "weights_only" in inspect.signature(strategy.load_checkpoint).parameters
    return {"weights_only": weights_only} if takes_it else {}


# Saving.


def keep_sharded(strategy: "Strategy", patches: Patches) -> None:
    """Keeps a strategy from gathering the state into a checkpoint."""
    for point, value in ((SAVES_SHARDS, True), (STATE_DICT_TYPE, "sharded")):
        if point.attribute in vars(strategy):
            patches.replace(strategy, point, value)


def default_checkpoint_io(strategy: "Strategy") -> "CheckpointIO | None":
    """The plugin inside any wrappers, if it writes files as Lightning's default one does."""
    plugin = strategy.checkpoint_io
    while hasattr(plugin, "checkpoint_io"):
        plugin = plugin.checkpoint_io
    is_default = type(plugin).save_checkpoint.__qualname__ == "TorchCheckpointIO.save_checkpoint"
    return plugin if is_default else None


def saves_in_background(strategy: "Strategy") -> bool:
    return hasattr(strategy.checkpoint_io, "_executor")


def saves_live_tensors_later(strategy: "Strategy") -> bool:
    """Whether it has an `AsyncCheckpointIO` of a release that does not copy the checkpoint."""
    kinds = (k for k in type(strategy.checkpoint_io).__mro__ if k.__name__ == "AsyncCheckpointIO")
    return any(not hasattr(sys.modules[kind.__module__], "_clone_tensor") for kind in kinds)


def after_pending_saves(strategy: "Strategy", action: Callable[[], None]) -> None:
    """With `AsyncCheckpointIO`, runs `action` once its queued saves are done, and all succeeded."""
    plugin: Any = strategy.checkpoint_io
    if getattr(plugin, "_executor", None) is None:
        action()
    else:
        plugin._executor.submit(lambda: None if plugin._error else action())


def _dataclasses_in(owner: object) -> Iterator[object]:
    for value in vars(owner).values():
        if dataclasses.is_dataclass(value):
            yield value
            yield from _dataclasses_in(value)
