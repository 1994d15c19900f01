"""What a loader draws from besides the global streams, such as a data set's own generator.

A resume loads no finished pass, so these are saved as each pass begins.
"""

import copy
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from lastgood.runtime.capture import RandomStream
from lastgood.runtime.walk import ATOMS, attributes_of
from lastgood.torch import _compat, digest, rng

_MAX_ITEMS = 32  # of a container. A longer one holds samples
_MAX_OBJECTS = 256  # that are looked at for one loader


class _SavedPart(RandomStream):
    """A sampler or a data set that checkpoints hold as it was within the pass."""

    __slots__ = ()

    def __init__(self, name: str, part: Any) -> None:
        super().__init__(name, part, part.state_dict, part.load_state_dict)

    def read(self) -> Any:
        return copy.deepcopy(super().read())

    def write(self, value: Any) -> None:
        """The state may be at the end of the pass before. Then one empty draw begins the next."""
        super().write(copy.deepcopy(value))
        if list(islice(self.owner, 1)):
            super().write(copy.deepcopy(value))


def of(loader: object, prefix: str = "", saved: Collection[object] = ()) -> list[RandomStream]:
    """Those of its parts that are among the `saved` in checkpoints, and then all its generators."""
    loader = _compat.unwrap_loader(loader)
    if not isinstance(loader, DataLoader):
        return []
    # Workers have their own copies of the last two.
    names = ["sampler", "batch_sampler", *([] if loader.num_workers else ["dataset", "collate_fn"])]
    stateful: list[RandomStream] = []
    streams = []
    for path, part in islice(_reach({name: getattr(loader, name) for name in names}), _MAX_OBJECTS):
        name = f"{prefix}{path}: {type(part).__name__}"
        if stream := rng.text_stream(name, part):
            streams.append(stream)
        elif any(part is own for own in saved):
            stateful.append(_SavedPart(name, part))
    return stateful + streams


@contextmanager
def keeping_saved(parts: Sequence[RandomStream]) -> Iterator[None]:
    """A block that draws a pass again up to its resume. What a part learned in it stays."""
    states = [(part.owner, part.read()) for part in parts if isinstance(part, _SavedPart)]
    yield
    for part, state in states:
        if digest.of_state(part.state_dict()) != digest.of_state(state):
            part.load_state_dict(state)


def _reach(roots: dict[str, object]) -> Iterator[tuple[str, object]]:
    """The objects in their attributes and short containers, the nearest first."""
    pending: deque[tuple[str, Any]] = deque(roots.items())
    seen = set()
    while pending:
        path, value = pending.popleft()
        kind = type(value)  # `isinstance` would run a proxy's code
        if kind in ATOMS or id(value) in seen or issubclass(kind, ModuleType | type | Tensor):
            continue
        seen.add(id(value))
        yield path, value
        members: Any = attributes_of(value)
        if kind in (dict, list, tuple) and len(value) <= _MAX_ITEMS:
            members = value if kind is dict else dict(enumerate(value))
        pending += ((f"{path}.{key}", member) for key, member in members.items())
