"""Where a run is in its data and its random streams, and the way back there after a resume."""

import logging
import zlib
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from lastgood.core.incident import listed
from lastgood.lightning import _compat, gathered, gradients, logged_metrics
from lastgood.lightning._compat import FitLoopInternals
from lastgood.lightning.gathered import GatheredAttributes
from lastgood.lightning.gradients import PendingGradients
from lastgood.lightning.switches import Switches
from lastgood.runtime.capture import RandomStream
from lastgood.runtime.patching import Patches
from lastgood.storage.schema import ResumeStage, StoredEpoch, StoredGathered, StoredPosition
from lastgood.torch import loader_parts, rng, tree
from lastgood.torch.checkpoint import files
from lastgood.torch.rng import RngState

_EPOCH_END = ("on_train_epoch_end",)
_PERSISTENT_WORKERS = "random augmentation in persistent workers cannot be put back"

log = logging.getLogger("lastgood")


class DataState(NamedTuple):
    """What moves on with every batch."""

    rng: RngState
    loaders: list[Any]
    prefetched: list[Any]
    pending: PendingGradients
    gathered: Callable[[], dict[str, Any]] | None


class ResumeState:
    """Follows the fit loop, so that a checkpoint can be resumed exactly.

    Args:
        before_batch_end: Is called for a batch whose checkpoint was saved ahead of its validation.
        keeping_loaded_state: Gives a block that cannot change what came from the checkpoint.

    Attributes:
        stage: Where a checkpoint taken now would resume.
            - "batch": a batch is done, and validation may be due;
            - "validated": so is that validation;
            - "between": all of it is done, and the next batch or the end of the epoch follows;
            - "epoch": the epoch is done;
            - None: nowhere exactly.
        rejected: Whether the last step was.
        switches: What hooks have changed in the model.
    """

    def __init__(
        self,
        internals: FitLoopInternals,
        before_batch_end: Callable[[], None],
        keeping_loaded_state: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._before_batch_end = before_batch_end
        self._keeping_loaded_state = keeping_loaded_state
        self._trainer = internals.trainer
        self._internals = internals
        self._logged_again: list[str] = []  # entries that last until their epoch's end
        self._reset()

    def _reset(self) -> None:
        self.stage: ResumeStage | None = None
        self.rejected = False
        self.switches = Switches(self._trainer)
        self._waiting: Collection[int] = ()
        self._epoch: StoredEpoch = {}
        self._window_start: tuple[DataState, Callable[[], None]] | None = None
        self._rewound_to: DataState | None = None
        self._held: dict[bool, StoredPosition] = {}  # by `is_private`
        self._loader_parts: list[RandomStream] = []
        self._gathered: GatheredAttributes | None = None
        # Of the checkpoint that is being resumed.
        self._loaded: StoredPosition | None = None
        self._loaded_loaders: list[Any] = []
        self._is_another_ranks = False
        self._loaders_started_as_before = False

    def attach(self, patches: Patches) -> None:
        """Begins to follow a `fit`."""
        self._reset()
        owners = (self._trainer.lightning_module, *_compat.callbacks(self._trainer))
        self._has_epoch_end_hook = any(_compat.overrides(o, _EPOCH_END) for o in owners)
        internals = self._internals
        internals.wrap(patches, _compat.EPOCH_START, self._around_epoch_start)
        internals.wrap(patches, _compat.EPOCH_RESET, self._around_epoch_reset)
        internals.wrap(patches, _compat.FIRST_BATCH, partial(self._around_first_batch, patches))

    def before_new_loaders_start(self) -> None:
        loaders = enumerate(self._internals.loaders)
        self._loader_parts = [p for i, loader in loaders for p in loader_parts.of(loader, f"{i}.")]
        if self._loaded and self._loaded["stage"] != "epoch":
            self._restore_rng(self._loaded["epoch"]["started"])
            self._loaders_started_as_before = True
        self._epoch = {"started": rng.storable(self._rng()), "new_workers": True}

    def begin_batch(self, begins_window: bool) -> None:
        self.stage = None
        self._held = {}
        if begins_window:
            data = self._data_state(with_gathered=self._has_epoch_end_hook)
            self._window_start = data, self._internals.save_counters()

    def end_batch(self, rejected: bool, waiting: Collection[int]) -> None:
        """`waiting` has the positions of the optimizers that have yet to use their gradients."""
        self.stage = "batch"
        self.rejected = rejected
        self._waiting = waiting

    def note_batch(self, batch: object) -> None:
        """Takes a training batch as it was loaded. An epoch's first is what verifies a resume."""
        if self._epoch.get("first", 0) is None:
            self._epoch = {**self._epoch, "first": _checksum(batch)}

    def rewind(self) -> None:
        """Goes back to the start of the window that an exception cut short."""
        assert self._window_start is not None
        self._rewound_to, restore_counters = self._window_start
        restore_counters()
        self.stage = "between"

    def hold(self) -> None:
        """Call ahead of a validation, which draws random numbers and moves metrics."""
        self._held = {}
        private = self.dump(is_private=True)
        public = private if self._internals.ends_epoch else self.dump(is_private=False)
        self._held = {True: private, False: public}

    def dump(self, is_private: bool) -> StoredPosition:
        """`is_private` is set for the guard's own checkpoints, which people do not pass on."""
        if self.stage is None:
            return {"stage": None}
        if self._held and self.stage == "batch":
            return self._held[is_private].copy()
        in_epoch = self.stage != "epoch"
        ends_epoch = in_epoch and self._internals.ends_epoch
        data = self._rewound_to or self._data_state(in_epoch and self._keeps_gathered)
        logged = logged_metrics.dump(self._internals, ends_epoch)
        # A list of scores has one number for each batch of this epoch, or for each epoch.
        numbers = max(self._internals.batches_used, self._trainer.current_epoch + 1)
        marked = data.gathered() if data.gathered else {}
        if stored := gathered.dump(marked, ends_epoch, None if is_private else numbers):
            logged["gathered"] = stored
        position: StoredPosition = {
            "stage": self.stage,
            "rejected": self.rejected,
            "rng": rng.storable(data.rng),
            "epoch": self._epoch,
            "epoch_complete": self._internals.epoch_complete,
            "reloaded": int(max(self._internals.loaders_made_in_epoch, 0)),
            # As bytes: a batch or a metric may hold NaN, which does not corrupt the checkpoint.
            "prefetched": _safe_bytes(data.prefetched),
            "logged": _safe_bytes(logged),
        }
        # A hook may have the model in evaluation mode as it saves, or as an exception ends it.
        is_training = self._trainer.training and self._trainer.lightning_module.training
        is_cut_short = self._trainer.interrupted and not self._rewound_to
        if is_training and not (self._internals.epoch_complete or is_cut_short):
            self.switches.note()
        if self.switches.changed:
            position["switches"] = self.switches.changed
        if (pending := data.pending.digest()) is not None:
            position["pending"] = pending
            position["gradients"] = data.pending.dump()
        return position

    def amend(self, checkpoint: dict[str, Any]) -> None:
        """After `rewind`, puts the loaders' earlier state in Lightning's part of a checkpoint."""
        if self._rewound_to and self._rewound_to.loaders:
            _compat.set_loader_states(checkpoint, self._rewound_to.loaders)

    def loader_states(self) -> list[Any]:
        return (self._rewound_to or self._data_state()).loaders

    def load(self, saved: StoredPosition | None, checkpoint: dict[str, Any], own: bool) -> None:
        """Call before Lightning restores its loops from `checkpoint`.

        Of a position that is not this rank's `own`, only the count of batches is taken.
        """
        stage = saved["stage"] if saved else None
        if saved is None or stage is None:
            when = "within a step" if saved else "without LastGood"
            _warn_inexact(f"the checkpoint was saved {when}")
            return
        self._is_another_ranks = not own
        self._loaded = saved.copy()
        if not own:
            self._loaded["prefetched"] = _safe_bytes([])
            self._loaded["epoch"] = {**saved["epoch"], "first": None}
        self._loaded_loaders = _compat.loader_states(checkpoint)
        _compat.complete_counters(checkpoint, stage)

    @property
    def _keeps_gathered(self) -> bool:
        """Whether a hook may read the module's attributes, and take them for the whole epoch's."""
        return self._has_epoch_end_hook or self._internals.ends_epoch

    def _data_state(self, with_gathered: bool = False) -> DataState:
        loaders = self._internals.loaders
        try:
            states = [loader.state_dict() for loader in loaders] if _all_stateful(loaders) else []
        except Exception:
            states = []  # Lightning asks again for a checkpoint, and that failure is reported
        pending = PendingGradients(self._trainer, self._waiting)
        marked = self._gathered.mark() if self._gathered and with_gathered else None
        return DataState(self._rng(), states, self._internals.prefetched, pending, marked)

    def _rng(self) -> RngState:
        generators = rng.generators_of(self._internals.loaders)
        return rng.capture(self._trainer.strategy.root_device, generators, self._loader_parts)

    def _restore_rng(self, state: RngState) -> None:
        generators = rng.generators_of(self._internals.loaders)
        if not self._is_another_ranks:
            rng.restore(state, self._trainer.strategy.root_device, generators, self._loader_parts)

    def _around_epoch_start(self, start_epoch: Callable[[], None]) -> None:
        self.stage = None
        self._gathered = self._gathered or GatheredAttributes(self._trainer.lightning_module)
        self._gathered.drop_shortened()
        self.switches.note()
        while self._logged_again:
            self._internals.results.pop(self._logged_again.pop(), None)
        saved = self._loaded
        if saved:
            self._internals.loaders_made_in_epoch = saved["reloaded"]
            if saved["logged"]:
                self._trainer.callback_metrics.update(files.read(saved["logged"])["monitored"])
        if saved and saved["stage"] == "epoch":
            self._loaded = None
            self._internals.forget_restart()
            if not saved["epoch_complete"] and saved["logged"]:
                self._internals.finish_epoch()
            self._restore_rng(saved["rng"])
            if _has_persistent_workers(self._internals.loaders):
                _warn_inexact(_PERSISTENT_WORKERS)
        if not saved:
            start_epoch()
        elif saved["stage"] == "epoch":
            self._set_up_model(saved, start_epoch)
        else:
            self._start_epoch_again(start_epoch)
            self._set_up_model(saved, lambda: None)
        self.switches.note()
        if self._internals.skips_backward and self._window_start is None:
            _warn_inexact("with no backward pass, this epoch's update takes earlier gradients")

    def _set_up_model(self, saved: StoredPosition, then: Callable[[], None]) -> None:
        """Puts back what Lightning does not. `then` runs hooks, which may make what is lacking."""
        self._waiting = gradients.load(self._trainer, saved.get("gradients", {}))
        if PendingGradients(self._trainer, self._waiting).digest() != saved.get("pending"):
            _warn_inexact("the gradients that were being accumulated are not all in the checkpoint")
        changed = saved.get("switches", {})
        self.switches.load(changed)
        lacking = self.switches.lacks(changed)
        then()
        if lacking := lacking & self.switches.lacks(changed):
            names = listed(sorted(lacking))
            _warn_inexact(f"hooks had added {names}, which Lightning does not bring back")

    def _start_epoch_again(self, start_epoch: Callable[[], None]) -> None:
        """Its hooks set up what no checkpoint holds, such as which layers are frozen."""
        with self._keeping_loaded_state():
            start_epoch()
            try:
                self._internals.make_up_for_epoch_start()
            except Exception as error:  # it may not bear a second call
                _warn_inexact(f"on_train_epoch_start has raised {error!r}")

    def _around_epoch_reset(self, reset: Callable[[], None]) -> None:
        if self._loaded is None:
            reset()

    def _around_first_batch(
        self, patches: Patches, start_loaders: Callable[[object], None], fetcher: object
    ) -> None:
        iterator = self._internals.loaders_iterator
        rng_before = rng.storable(self._rng())
        start_loaders(fetcher)
        saved, self._loaded = self._loaded, None
        if saved:
            self._resume_mid_epoch(saved, patches)
            return
        if self._internals.loaders_iterator is not iterator:
            self._epoch = {"started": rng_before, "new_workers": False}
        # A sampler without workers draws its seed only when the first batch is asked for.
        self._epoch = {**self._epoch, "fetching": rng.storable(self._rng()), "first": None}

    def _resume_mid_epoch(self, saved: StoredPosition, patches: Patches) -> None:
        internals = self._internals
        loaders = internals.loaders
        internals.forget_restart()
        self._epoch = saved["epoch"]
        has_states = len(loaders) == len(self._loaded_loaders) and not self._is_another_ranks
        if internals.draws_own_batches:
            problem: str | None = "training_step draws its own batches from dataloader_iter"
        elif has_states and _all_stateful(loaders):
            problem = self._load_loaders(saved["prefetched"])
        else:
            problem = self._fast_forward_loaders(saved["prefetched"])
        if _has_persistent_workers(loaders):
            problem = problem or _PERSISTENT_WORKERS
        if problem:
            _warn_inexact(problem)
        self._restore_rng(saved["rng"])
        logged = files.read(saved["logged"]) if saved["logged"] else None
        if logged:
            logged_metrics.load(logged, internals, patches)
        # A checkpoint from the last of `max_steps` may be resumed with more.
        if logged and "gathered" in logged and self._keeps_gathered:
            self._load_gathered(logged["gathered"])
        self.stage = saved["stage"]
        self.rejected = saved["rejected"]
        if self.stage == "batch":
            self._before_batch_end()
            internals.finish_batch()
        elif self.stage == "validated":
            internals.finish_validated_batch()
        if logged and internals.ends_epoch:
            self._logged_again = logged_metrics.log_again(logged, internals)

    def _load_gathered(self, saved: StoredGathered) -> None:
        is_of_use = saved["is_whole"] or (saved["values"] and self._internals.ends_epoch)
        if self._gathered and is_of_use:
            self._gathered.load(saved, self._trainer.strategy.root_device)
        if not is_of_use:
            _warn_inexact("on_train_epoch_end will lack what the module had gathered so far")
        elif not saved["is_whole"]:
            _warn_inexact("of the long lists in the module, only the last items were saved")

    def _load_loaders(self, prefetched: bytes | None) -> str | None:
        """Loads stateful loaders, and returns what keeps the resume from being exact.

        Lightning loads them too, but starts them early if `estimated_stepping_batches` is read.
        """
        for loader, state in zip(self._internals.loaders, self._loaded_loaders, strict=True):
            loader.load_state_dict(state)
        if prefetched is None:
            self._internals.continue_loaders(None)
            return "the batch that Lightning had fetched ahead could not be saved, and is left out"
        self._internals.continue_loaders(files.read(prefetched))
        return None

    def _fast_forward_loaders(self, prefetched: bytes | None) -> str | None:
        """Shuffles the epoch as it was shuffled before, and reads past the batches that it used."""
        internals = self._internals
        epoch = self._epoch
        if self._loaders_started_as_before and not internals.data_has_length:
            # A stream may not start over, and Lightning has already read its first batch.
            internals.count_from_epoch_start()
        else:
            # Started again, since only now does a sampler know its epoch.
            if epoch["new_workers"]:
                internals.stop_workers()
            self._restore_rng(epoch["started"])
            internals.restart_loaders()
        self._restore_rng(epoch["fetching"])
        problem = None
        for index in range(internals.batches_used):
            fetched = internals.fetch()
            if fetched is None:
                return "the data is shorter than it was"
            if index == 0 and epoch["first"] not in (None, _checksum(fetched[0])):
                problem = "the data loader does not give the batches that it gave before"
        if prefetched and internals.prefetched:
            # It was augmented with random numbers from between two steps, which no replay draws.
            internals.prefetched = files.read(prefetched) or internals.prefetched
        return problem


def _warn_inexact(cause: str) -> None:
    log.warning("This resume may not be exact: %s.", cause)


def _all_stateful(loaders: list[Any]) -> bool:
    return all(hasattr(x, "state_dict") and hasattr(x, "load_state_dict") for x in loaders)


def _has_persistent_workers(loaders: list[Any]) -> bool:
    return any(getattr(loader, "persistent_workers", False) for loader in loaders)


def _safe_bytes(value: object) -> bytes | None:
    """None if `value` cannot be saved, or would not load under `weights_only=True`."""
    try:
        content, unsafe_classes = files.to_bytes(value)
    except Exception:
        return None
    return None if unsafe_classes else content


def _checksum(batch: object) -> int:
    """Format 1 stores this, so it may not come to cover more, such as plain objects."""
    checksum = 0
    for _, tensor in tree.leaves(batch, tree.is_tensor, plain_objects=False):
        # A tensor whose bytes cannot be had, such as a sparse one, is left out.
        with suppress(RuntimeError, TypeError):
            flat = tensor.detach().resolve_conj().flatten().contiguous()
            checksum = zlib.crc32(flat.view(torch.uint8).numpy(force=True).data, checksum)
    return checksum
