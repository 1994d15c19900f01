"""Where a run is in its data and its random streams, and the way back there after a resume."""

import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from lastgood.lightning import _compat, logged_metrics
from lastgood.lightning._compat import FitLoopInternals
from lastgood.runtime.patching import Patches
from lastgood.torch import rng
from lastgood.torch.checkpoint import files
from lastgood.torch.checks.exact import tensors_in

log = logging.getLogger("lastgood")


class DataState(NamedTuple):
    """What moves on with every batch."""

    rng: dict[str, Any]
    loaders: list[Any]
    prefetched: list[Any]


class ResumeState:
    """Follows the fit loop. `stage` says where a checkpoint taken now would resume:

    - "batch": a window's last batch is done, and validation may be due;
    - "validated": so is that validation;
    - "between": all of it is done, and the next batch or the end of the epoch follows;
    - "epoch": the epoch is done;
    - None: nowhere exactly.
    """

    def __init__(self, trainer: Any, internals: FitLoopInternals, patches: Patches) -> None:
        self.stage: str | None = None
        self.rejected = False
        self._trainer = trainer
        self._internals = internals
        self._patches = patches
        self._epoch: dict[str, Any] = {}
        self._window: tuple[DataState, Callable[[], None]] | None = None
        self._rewound: DataState | None = None
        self._resume: dict[str, Any] | None = None
        self._loader_states: list[Any] = []
        self._started_as_before = self._foreign = False
        internals.wrap(
            patches,
            new_loader=self._new_loader,
            epoch_start=self._epoch_start,
            epoch_reset=self._epoch_reset,
            first_batch=self._first_batch,
        )
        patches.wrap(trainer.precision_plugin, "convert_input", self._see_batch)

    def window_begins(self) -> None:
        self.stage = None
        self._window = self._streams(), self._internals.counts()

    def rewind(self) -> None:
        """Back to the start of the window that an exception cut short."""
        assert self._window is not None
        self._rewound, rewind_counts = self._window
        rewind_counts()
        self.stage = "between"

    def dump(self) -> dict[str, Any]:
        if self.stage is None:
            return {"stage": None}
        streams = self._rewound or self._streams()
        # As bytes: a batch or a metric may hold NaN, and the checkpoint is not corrupt for that.
        prefetched, refused = _packed(streams.prefetched)
        metrics, refused_metrics = _packed(logged_metrics.dump(self._trainer, self._internals))
        return {
            "stage": self.stage,
            "rejected": self.rejected,
            "rng": rng.storable(streams.rng),
            "epoch": self._epoch,
            "epoch_complete": self._internals.epoch_complete,
            "reloaded": int(max(self._internals.reloaded_in_epoch, 0)),
            "prefetched": None if refused else prefetched,
            "logged": None if refused_metrics else metrics,
        }

    def amend(self, checkpoint: dict[str, Any]) -> None:
        if self._rewound and self._rewound.loaders:
            _compat.set_loader_states(checkpoint, self._rewound.loaders)

    def loader_states(self) -> list[Any]:
        return (self._rewound or self._streams()).loaders

    def load(
        self, saved: dict[str, Any] | None, checkpoint: dict[str, Any], own: bool = True
    ) -> None:
        """Call before Lightning restores its loops from `checkpoint`.

        Of a place that is not this rank's `own`, only the count of batches is taken.
        """
        if not saved or saved["stage"] is None:
            _inexact(
                "the checkpoint was saved " + ("within a step" if saved else "without LastGood")
            )
            return
        self._foreign = not own
        if not own:
            saved = saved | {
                "prefetched": files.packed([])[0],
                "epoch": saved["epoch"] | {"first": None},
            }
        self._resume = saved
        self._loader_states = _compat.loader_states(checkpoint)
        _compat.complete_counters(checkpoint, saved["stage"])

    def _streams(self) -> DataState:
        loaders = self._internals.loaders
        try:
            states = [loader.state_dict() for loader in loaders] if _all_stateful(loaders) else []
        except Exception:
            states = []  # Lightning asks again for a checkpoint, and that failure is reported
        return DataState(self._rng(), states, list(getattr(self._internals.fetcher, "batches", ())))

    def _rng(self) -> dict[str, Any]:
        generators = rng.generators_of(self._internals.loaders)
        return rng.capture(self._trainer.strategy.root_device, generators)

    def _set_rng(self, state: dict[str, Any]) -> None:
        generators = rng.generators_of(self._internals.loaders)
        if not self._foreign:
            rng.apply(state, self._trainer.strategy.root_device, generators)

    def _new_loader(self, original: Callable[[], None]) -> None:
        original()
        if self._resume and self._resume["stage"] != "epoch":
            self._set_rng(self._resume["epoch"]["started"])
            self._started_as_before = True
        self._epoch = {"started": rng.storable(self._rng()), "new_workers": True}

    def _epoch_start(self, original: Callable[[], None]) -> None:
        self.stage = None
        if saved := self._resume:
            self._internals.reloaded_in_epoch = saved["reloaded"]
            if saved["logged"]:
                self._trainer.callback_metrics.update(files.read(saved["logged"])["monitored"])
        if saved and saved["stage"] == "epoch":
            self._resume = None
            self._internals.forget_restart()
            if not saved["epoch_complete"] and saved["logged"]:
                self._internals.finish_epoch()
            self._set_rng(saved["rng"])
            if _has_persistent_workers(self._internals.loaders):
                _inexact(_PERSISTENT)
        original()

    def _epoch_reset(self, original: Callable[[], None]) -> None:
        if self._resume is None:
            original()

    def _first_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        iterator, before = self._internals.iterator, rng.storable(self._rng())
        original(fetcher)
        saved, self._resume = self._resume, None
        if saved:
            self._go_to(saved)
            return
        if self._internals.iterator is not iterator:
            self._epoch = {"started": before, "new_workers": False}
        # A sampler without workers draws its seed only when the first batch is asked for.
        self._epoch = self._epoch | {"fetching": rng.storable(self._rng()), "first": None}

    def _see_batch(self, original: Callable[[Any], Any], batch: Any) -> Any:
        if self._trainer.training and self._epoch.get("first", 0) is None:
            self._epoch = self._epoch | {"first": _fingerprint(batch)}
        return original(batch)

    def _go_to(self, saved: dict[str, Any]) -> None:
        internals, loaders = self._internals, self._internals.loaders
        internals.forget_restart()
        self._epoch = saved["epoch"]
        if internals.draws_own_batches:
            problem: str | None = "training_step draws its own batches from dataloader_iter"
        elif (
            _all_stateful(loaders)
            and len(loaders) == len(self._loader_states)
            and not self._foreign
        ):
            problem = self._load_loaders(saved)
        else:
            problem = self._replay_loaders(saved["prefetched"])
        if _has_persistent_workers(loaders):
            problem = problem or _PERSISTENT
        if problem:
            _inexact(problem)
        self._set_rng(saved["rng"])
        if saved["logged"]:
            logged_metrics.load(
                files.read(saved["logged"]), self._trainer, internals, self._patches
            )
        self.stage, self.rejected = saved["stage"], saved["rejected"]
        if self.stage == "batch":
            internals.finish_batch()

    def _load_loaders(self, saved: dict[str, Any]) -> str | None:
        """Loaded again: Lightning starts them too early if `estimated_stepping_batches` is read."""
        fetcher, used = self._internals.fetcher, self._internals.batches_used
        for loader, state in zip(self._internals.loaders, self._loader_states, strict=True):
            loader.load_state_dict(state)
        if saved["prefetched"] is None:
            iter(fetcher)
            fetcher.fetched += used
            return "the batch that Lightning had fetched ahead could not be saved, and is left out"
        # A loader with no length is read one batch ahead, and its state is past that batch.
        ahead, fetcher.prefetch_batches = fetcher.prefetch_batches, 0
        iter(fetcher)
        fetcher.prefetch_batches, fetcher.batches = ahead, files.read(saved["prefetched"])
        fetcher.fetched = used + len(fetcher.batches)
        if fetcher.length is None and used:
            fetcher.done = not fetcher.batches
        return None

    def _replay_loaders(self, prefetched: bytes | None) -> str | None:
        """Shuffles the epoch as it was shuffled before, and reads past the batches that it used."""
        fetcher, epoch, problem = self._internals.fetcher, self._epoch, None
        if fetcher.length is None and self._started_as_before:
            # A stream may not start over, and Lightning has already read its first batch.
            fetcher.fetched = len(fetcher.batches)
        else:
            # Started again, since only now does a sampler know its epoch.
            if epoch["new_workers"]:
                self._internals.stop_workers()
            self._set_rng(epoch["started"])
            iter(fetcher)
        self._set_rng(epoch["fetching"])
        for index in range(self._internals.batches_used):
            fetched = next(fetcher, None)
            if fetched is None:
                return "the data is shorter than it was"
            if index == 0 and epoch["first"] not in (None, _fingerprint(fetched[0])):
                problem = "the data loader does not give the batches that it gave before"
        if prefetched and fetcher.batches:
            # It was augmented with random numbers from between two steps, which no replay draws.
            fetcher.batches = files.read(prefetched) or fetcher.batches
        return problem


_PERSISTENT = "random augmentation in persistent workers cannot be put back"


def _inexact(cause: str) -> None:
    log.warning("This resume may not be exact: %s.", cause)


def _all_stateful(loaders: list[Any]) -> bool:
    return all(hasattr(x, "state_dict") and hasattr(x, "load_state_dict") for x in loaders)


def _has_persistent_workers(loaders: list[Any]) -> bool:
    return any(getattr(loader, "persistent_workers", False) for loader in loaders)


def _packed(value: Any) -> tuple[bytes, bool]:
    try:
        content, refused = files.packed(value)
    except Exception:
        return b"", True
    return content, bool(refused)


def _fingerprint(batch: Any) -> int:
    checksum = 0
    for _, tensor in tensors_in(batch):
        # A tensor whose bytes cannot be had, such as a sparse one, is left out.
        with suppress(RuntimeError, TypeError):
            flat = tensor.detach().resolve_conj().flatten().contiguous()
            checksum = zlib.crc32(flat.view(torch.uint8).numpy(force=True).data, checksum)
    return checksum
