"""Where a hand-written loop is in its data and its random streams, and the way back there."""

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from torch import Generator, Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lastgood.runtime.cursor import DataCursor
from lastgood.runtime.held import MAX_ITEMS, held
from lastgood.storage.schema import LoopStage, TorchRank
from lastgood.torch import _compat, rng
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.rng import RngState

T = TypeVar("T")

_PLAIN_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)

log = logging.getLogger("lastgood")


class DataPosition:
    """This rank's position at the end of the last attempt, or at the draw of the next batch.

    Attributes:
        source_states: Those of the loaders and generators in `extra`.
        stage: How far the loop has come with its own work. None at the end of an attempt.
        batches_in_attempt: Those that were drawn for the last one, and at least 1.
    """

    def __init__(self, objects: LoopObjects) -> None:
        self.cursor = DataCursor()
        self.source_states: dict[str, Any] = {}
        self.stage: LoopStage | None = None
        self.batches_in_attempt = 1
        self._objects = objects
        self._generators = [v for v in objects.extra.values() if isinstance(v, Generator)]
        self._dicts_at_draw: dict[str, Any] = {}
        self._resumes_at_draw = False
        self._rng = rng.capture(objects.device)
        self._rng_at_pass: RngState | None = None  # of this position's pass
        self._rng_at_latest_pass: RngState | None = None
        self._rng_at_resume: RngState | None = None  # until the first pass or attempt

    def end_attempt(self) -> None:
        self._rng = rng.capture(self._objects.device)
        self._rng_at_pass = self._rng_at_latest_pass
        self._rng_at_resume = None
        self.source_states = self._objects.data_source_states()
        passes, used = self.cursor.used or (0, 0)
        earlier = used if passes == self.cursor.passes - 1 else 0
        self.batches_in_attempt = max(self.cursor.drawn - earlier, 1)
        self.cursor.end_attempt()
        self.stage = None
        self._dicts_at_draw = {}

    def rng_has_moved(self) -> bool:
        """Whether random numbers have been drawn since this position was taken."""
        return not rng.equal(self._rng, rng.capture(self._objects.device))

    def mark(self) -> Callable[[], None]:
        """Call just before a batch is drawn. Returns a function that moves the position there."""
        used = self.cursor.passes - 1, self.cursor.drawn
        rng_state = rng.capture(self._objects.device)
        source_states = self._objects.data_source_states()
        dicts = {
            name: held(dict(value), _copy_if_count) for name, value in self._objects.dicts.items()
        }

        def move_to_draw() -> None:
            self.cursor.used = used
            self._rng = rng_state
            self._rng_at_pass = self._rng_at_latest_pass
            self.source_states = source_states
            self._dicts_at_draw = dicts
            self.stage = "next batch"

        return move_to_draw

    def undo_work_ahead(self) -> None:
        """Leaves out of a checkpoint what the loop has counted for a step that was never made."""
        self.source_states = self.source_states | self._dicts_at_draw

    def dump(self, with_sources: bool) -> TorchRank:
        stored: TorchRank = {
            "used": self.cursor.used,
            "rng": rng.storable(self._rng),
            "rng_at_pass": rng.storable(self._rng_at_pass) if self._rng_at_pass else None,
            "sources": self.source_states if with_sources else {},
            "passes": self.cursor.dump_passes(),
        }
        if self.stage:
            stored["loop"] = self.stage
        return stored

    def load(self, saved: TorchRank, step: int, own: bool) -> None:
        """Of a position that is not this rank's `own`, only the count of batches is taken."""
        self.cursor.resume(saved["used"], step, saved.get("passes", ()))
        self.source_states = {}
        self.stage = None
        self._resumes_at_draw = saved.get("loop") == "next batch" and saved["used"] is not None
        if own:
            self._rng_at_pass = self._rng_at_latest_pass = saved["rng_at_pass"]
            rng.restore(saved["rng"], self._objects.device)
            self._rng_at_resume = rng.capture(self._objects.device, self._generators)

    def skip_pass(self, data: object, count: int | None) -> None:
        """Takes a loader through `count` batches of a finished pass, or all, and loads none.

        A sampler may keep a generator or a count of epochs, so its indices are drawn again.
        """
        loader = _compat.unwrap_loader(data)
        if isinstance(loader, DataLoader) and self.cursor.finished_pass(is_iterator=False):
            for _ in islice(self._own_indices(loader), count):
                pass
        _compat.count_pass(data, is_whole=count is None)

    def begin_pass(
        self, data: Iterable[T], start: int, skip_to_start: Callable[[], Iterator[T]]
    ) -> Iterator[T]:
        """The batches from `start` on. After a resume, they are shuffled as they were before."""
        device = self._objects.device
        loader = _compat.without_progress_bar(data)
        generators = rng.generators_of([loader]) + self._generators
        resumed = self._rng_at_resume if start or self._resumes_at_draw else None
        self._rng_at_resume = None
        if self._objects.has(loader):
            batches = iter(data)  # it has resumed by itself
        elif resumed and self._rng_at_pass:
            if getattr(loader, "persistent_workers", False):
                log.warning(
                    "The resume is not exact for random augmentation in persistent workers."
                )
                if self.cursor.passes > 1:
                    iter(loader)  # starting the workers draws a seed, which later passes do not
            rng.restore(self._rng_at_pass, device, generators)
            batches = skip_to_start()
        else:
            self._rng_at_latest_pass = rng.capture(device, generators)
            return skip_to_start()
        if resumed:
            rng.restore(resumed, device, self._generators)
        return batches

    def _own_indices(self, loader: DataLoader[Any]) -> Iterable[object]:
        """What the loader takes its indices from, or nothing if that needs no catching up."""
        indices = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        sampler = loader.sampler if loader.batch_size else indices
        is_saved = type(sampler) in _PLAIN_SAMPLERS or self._objects.has(sampler)
        return () if is_saved or isinstance(loader.dataset, IterableDataset) else indices


def _copy_if_count(item: object) -> object:
    """Other tensors, such as an average of the weights, would cost a launch each at every draw."""
    if not isinstance(item, Tensor) or item.requires_grad:
        return item
    is_count = item.numel() <= (1 if item.is_floating_point() else MAX_ITEMS)
    return item.clone() if is_count else item
