"""Notes which of a data set's samples a `DataLoader` puts into each batch."""

import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lastgood.core.batch import Arrays
from lastgood.runtime.patching import Patches
from lastgood.torch import _compat, rng
from lastgood.torch.batch import TorchBatch

T = TypeVar("T")

_READ_AHEAD = 4  # batches that a loop may have taken from the loader, and not yet used
_LOAD_TIMEOUT_S = 30


class LoaderDraw(NamedTuple):
    """The indices that one batch of a loader was made from."""

    loader: DataLoader[Any]
    indices: tuple[int, ...]
    is_one_item: bool

    def load_each(self) -> list[Arrays] | None:
        """In a worker if the loader has any, since a data set may open files for each process."""
        loader = self.loader
        if loader.batch_sampler is None or loader.collate_fn is default_collate:
            return None
        workers = min(loader.num_workers, 1)
        cpu = torch.device("cpu")
        before = rng.capture(cpu)
        try:
            alone = DataLoader(
                loader.dataset,
                batch_sampler=[[index] for index in self.indices],
                num_workers=workers,
                collate_fn=loader.collate_fn,
                timeout=_LOAD_TIMEOUT_S * workers,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
            )
            return [TorchBatch([batch]).arrays() for batch in alone]
        except Exception:
            return None  # it takes only whole batches
        finally:
            rng.restore(before, cpu)


class _SamplerLog:
    """The last few things that a sampler has given one of a loader's iterators."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        in_flight = loader.num_workers * (loader.prefetch_factor or 0)
        self.given: deque[Any] = deque(maxlen=in_flight + _READ_AHEAD)
        self.iterator: Callable[[], object] = lambda: None


class SampleTracker:
    """Follows one loader at a time, and says what the batch that it gave last was made of.

    Args:
        patches: The run's. The loader is let go when they come off.

    Attributes:
        current: The draw of the batch that `draws` gave last.
    """

    def __init__(self, patches: Patches, enabled: bool = True) -> None:
        self._enabled = enabled
        self.current: LoaderDraw | None = None
        self._run_patches = patches
        self._patches = Patches()
        self._given: object = None
        self._loader: DataLoader[Any] | None = None
        self._active: _SamplerLog | None = None

    def follow(self, data: object) -> None:
        """Call before `data` is iterated. Anything but a loader with a sampler has no indices."""
        loader = _compat.unwrap_loader(data)
        if loader is not self._loader:
            self.stop()
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return
        if self._enabled and (loader.in_order or not loader.num_workers):
            self._given = data
            self._loader = loader
            self._patches.wrap(loader, _compat.LOADER_ITERATOR, partial(self._start, loader))
            self._run_patches.defer(self.stop)

    def stop(self) -> None:
        self._patches.remove()
        self._given = None
        self._loader = None
        self._active = None
        self.current = None

    def latest(self, ahead: int = 0) -> LoaderDraw | None:
        """Call straight after a batch is drawn. The caller has read `ahead` more than it uses."""
        loader = self._loader
        iterator = self._active and self._active.iterator()
        if loader is None or self._active is None or iterator is None:
            return None
        back = ahead + _compat.batches_held(self._given) + _compat.batches_in_flight(iterator)
        try:
            given = self._active.given[-1 - back]
            given = given.tolist() if hasattr(given, "tolist") else given
            is_one_item = loader.batch_sampler is None and not isinstance(given, list)
            indices = tuple(map(operator.index, [given] if is_one_item else given))
        except (IndexError, TypeError):
            return None  # a sampler may give keys of any kind
        return LoaderDraw(loader, indices, is_one_item)

    def draws(self, batches: Iterator[T]) -> Iterator[T]:
        """`batches`, each of which sets `current`."""
        try:
            for batch in batches:
                self.current = self.latest()
                yield batch
        finally:
            self.current = None

    def _start(self, loader: DataLoader[Any], make_iterator: Callable[[], object]) -> object:
        """Workers are sent their first indices while the iterator is being made."""
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        attributes = vars(loader)
        sampler = attributes[name]
        log = _SamplerLog(loader)
        attributes[name] = _NotingSampler(sampler, partial(self._note, log))
        try:
            iterator = make_iterator()
        finally:
            attributes[name] = sampler
        log.iterator = weakref.ref(iterator)
        return iterator

    def _note(self, log: _SamplerLog, indices: Iterator[Any]) -> Any:
        """The pass that moved last is the loop's, if a callback has started the loader too."""
        self._active = log
        given = next(indices)
        log.given.append(list(given) if isinstance(given, list) else given)
        return given


class _Proxy:
    """Passes for another object, so that a stateful loader still saves its sampler's state."""

    def __init__(self, original: Any, advance: Callable[[Iterator[Any]], Any]) -> None:
        self._original = original
        self._advance = advance

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)


class _NotingSampler(_Proxy):
    """A sampler whose iterators move by `advance`."""

    def __iter__(self) -> Iterable[Any]:
        return _NotingIterator(iter(self._original), self._advance)

    def __len__(self) -> int:
        return len(self._original)


class _NotingIterator(_Proxy):
    def __iter__(self) -> "_NotingIterator":
        return self

    def __next__(self) -> Any:
        return self._advance(self._original)
