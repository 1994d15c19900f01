"""Where a hand-written loop is in its data and its random streams, and the way back there."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from lastgood.runtime.cursor import DataCursor
from lastgood.storage.schema import TorchRank
from lastgood.torch import rng
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.rng import RngState

T = TypeVar("T")

log = logging.getLogger("lastgood")


class DataPosition:
    """This rank's position at the end of the last attempt. The loop moves on before the next.

    Attributes:
        source_states: Those of the loaders and generators in `extra`.
    """

    def __init__(self, objects: LoopObjects) -> None:
        self.cursor = DataCursor()
        self.source_states: dict[str, Any] = {}
        self._objects = objects
        self._rng = rng.capture(objects.device)
        self._rng_at_pass: RngState | None = None
        self._rng_at_resume: RngState | None = None  # until the first pass or attempt

    def end_attempt(self) -> None:
        self._rng = rng.capture(self._objects.device)
        self._rng_at_resume = None
        self.source_states = self._objects.data_source_states()
        self.cursor.end_attempt()

    def dump(self, with_sources: bool) -> TorchRank:
        return {
            "used": self.cursor.used,
            "rng": rng.storable(self._rng),
            "rng_at_pass": rng.storable(self._rng_at_pass) if self._rng_at_pass else None,
            "sources": self.source_states if with_sources else {},
        }

    def load(self, saved: TorchRank, step: int, own: bool) -> None:
        """Of a position that is not this rank's `own`, only the count of batches is taken."""
        self.cursor.resume(saved["used"], step)
        if own:
            self._rng_at_pass = saved["rng_at_pass"]
            self._rng_at_resume = saved["rng"]
            rng.restore(saved["rng"], self._objects.device)

    def begin_pass(
        self, data: Iterable[T], start: int, skip_to_start: Callable[[], Iterator[T]]
    ) -> Iterator[T]:
        """The batches from `start` on. After a resume, they are shuffled as they were before."""
        device = self._objects.device
        generators = rng.generators_of([data])
        resumed = self._rng_at_resume if start else None
        self._rng_at_resume = None
        if self._objects.has(data):
            batches = iter(data)  # it has resumed by itself
        elif resumed and self._rng_at_pass:
            if getattr(data, "persistent_workers", False):
                log.warning(
                    "The resume is not exact for random augmentation in persistent workers."
                )
                if self.cursor.passes > 1:
                    iter(data)  # starting the workers draws a seed, which later passes do not
            rng.restore(self._rng_at_pass, device, generators)
            batches = skip_to_start()
        else:
            self._rng_at_pass = rng.capture(device, generators)
            return skip_to_start()
        if resumed:
            rng.restore(resumed, device)
        return batches
