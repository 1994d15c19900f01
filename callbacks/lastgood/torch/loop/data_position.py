"""Where a hand-written loop is in its data and its random streams, and the way back there."""

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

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
from lastgood.torch import _compat, loader_parts, rng
from lastgood.torch.loop import repeated_work
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.rng import RngState

T = TypeVar("T")

_PLAIN_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)
_INEXACT_WORKERS = "The resume is not exact for random augmentation in persistent workers."

log = logging.getLogger("lastgood")


class _PassStart(NamedTuple):
    """How a pass began: the random streams, and the digests of the loop's sums."""

    rng: RngState
    digests: dict[str, int]


class DataPosition:
    """This rank's position at the end of the last attempt, or at the draw of the next batch.

    Attributes:
        source_states: Those of the loaders and generators in `extra`.
        stage: How far the loop has come with its own work. None at the end of an attempt.
        batches_in_attempt: Those that were drawn for the last one, and at least 1.
    """

    def __init__(self, objects: LoopObjects) -> None:
        in_extra = (rng.text_stream(f"extra.{name}", v) for name, v in objects.extra.items())
        self.cursor = DataCursor([*rng.global_streams(objects.device), *filter(None, in_extra)])
        self.source_states: dict[str, Any] = {}
        self.stage: LoopStage | None = None
        self.batches_in_attempt = 1
        self._objects = objects
        self._generators = [v for v in objects.extra.values() if isinstance(v, Generator)]
        self._dicts_at_draw: dict[str, Any] = {}
        self._resumes_at_draw = False
        self._rng = rng.capture(objects.device)
        self._pass: _PassStart | None = None  # this position's
        self._latest_pass: _PassStart | None = None
        self._rng_at_resume: RngState | None = None  # until the first pass or attempt

    def end_attempt(self) -> None:
        self._rng = rng.capture(self._objects.device)
        self._pass = self._latest_pass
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
            self._pass = self._latest_pass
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
            "rng_at_pass": rng.storable(self._pass.rng) if self._pass else None,
            "sources": self.source_states if with_sources else {},
            "passes": self.cursor.dump_passes(),
        }
        if draws := self.cursor.dump_draws():
            stored["draws"] = draws
        if self._pass and self._pass.digests:
            stored["extra_at_pass"] = self._pass.digests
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
            at_pass = saved["rng_at_pass"]
            digests = saved.get("extra_at_pass", {})
            self._pass = self._latest_pass = _PassStart(at_pass, digests) if at_pass else None
            rng.restore(saved["rng"], self._objects.device)
            self._rng_at_resume = rng.capture(self._objects.device, self._generators)
            self.cursor.order.load(saved.get("draws", ()))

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
        """The batches from `start` on. A resumed pass is shuffled from the streams that it had."""
        objects = self._objects
        loader = _compat.without_progress_bar(data)
        resumes_itself = objects.has(loader)
        generators = rng.generators_of([loader]) + self._generators
        sources = objects.data_sources.values()
        parts = [] if resumes_itself else loader_parts.of(loader, saved=sources)
        resumed = self._rng_at_resume if start or self._resumes_at_draw else None
        self._rng_at_resume = None
        began = self._pass if resumed else None  # how this pass began before the resume
        if began is None:
            now = rng.capture(objects.device, generators, parts)
            self._latest_pass = _PassStart(now, repeated_work.digests_of_sums(objects))
        if resumes_itself and start:
            _compat.stay_in_pass(loader)

        if resumes_itself and (began is None or _saves_its_order(loader)):
            batches = iter(data)
        elif began is None:
            return skip_to_start()
        else:
            if getattr(loader, "persistent_workers", False):
                log.warning(_INEXACT_WORKERS)
            _compat.start_as_before(loader, is_first_pass=self.cursor.passes == 1)
            with loader_parts.keeping_saved(parts):
                rng.restore(began.rng, objects.device, generators, parts)
                batches = _shuffled_now(data, start) if resumes_itself else skip_to_start()
        if resumed:
            rng.restore(resumed, objects.device, self._generators)
        return batches

    def _own_indices(self, loader: DataLoader[Any]) -> Iterable[object]:
        """What the loader takes its indices from, or nothing if that needs no catching up."""
        indices = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        sampler = loader.sampler if loader.batch_size else indices
        is_saved = type(sampler) in _PLAIN_SAMPLERS or self._objects.has(sampler)
        return () if is_saved or isinstance(loader.dataset, IterableDataset) else indices


def _saves_its_order(loader: object) -> bool:
    """PyTorch's own shuffling has no state, so a stateful loader skips into whatever it draws."""
    batcher = getattr(_compat.unwrap_loader(loader), "batch_sampler", None)
    batcher = getattr(batcher, "batch_sampler", batcher)  # within Accelerate's for one rank
    return not isinstance(getattr(batcher, "sampler", None), RandomSampler)


def _shuffled_now(data: Iterable[T], start: int) -> Iterator[T]:
    """The rest of a stateful loader's pass. Its sampler shuffles at the first draw."""
    batches = iter(data)
    return chain([*islice(batches, min(start, 1))], batches)


def _copy_if_count(item: object) -> object:
    """Other tensors, such as an average of the weights, would cost a launch each at every draw."""
    if not isinstance(item, Tensor) or item.requires_grad:
        return item
    is_count = item.numel() <= (1 if item.is_floating_point() else MAX_ITEMS)
    return item.clone() if is_count else item
