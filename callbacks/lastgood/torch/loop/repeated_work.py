"""Takes back what a resumed loop does again as it runs through the passes that were finished."""

import copy
import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from lastgood.storage.schema import TorchRank
from lastgood.torch import digest
from lastgood.torch.checkpoint.host_copy import HostCopy
from lastgood.torch.loop import stateful
from lastgood.torch.loop.objects import LoopObjects

T = TypeVar("T")

_Part = tuple[str, Any]  # a name in `extra`, and for a dict one of its keys
_WHOLE = object()
_MAX_SUMS = 64  # in one state
_MAX_ELEMENTS = 2**20  # of one sum, such as a confusion matrix

log = logging.getLogger("lastgood")


class RepeatedWork:
    """Holds `extra` and the rates as they were resumed, until the loop is back where it was saved.

    What changes after the first pass has begun is put back. An earlier change is deliberate, unless
    it resets a sum to what that was as the resumed pass began. A run that had ended has used its
    sums, so there a reset stands, such as that of a count that has stopped it early.
    """

    def __init__(self, objects: LoopObjects, saved: TorchRank) -> None:
        self._objects = objects
        self._run_had_ended = saved.get("loop") == "ended"
        self._at_pass = {} if self._run_had_ended else saved.get("extra_at_pass", {})
        self._resumed = {part: HostCopy(state).get() for part, state in self._parts().items()}
        self._groups = [
            (group, {key: copy.deepcopy(value) for key, value in group.items() if key != "params"})
            for optimizer in objects.state.optimizers
            for group in optimizer.param_groups
        ]
        self._at_first_pass: dict[_Part, int] | None = None
        self._rates_at_first_pass: int | None = None  # until they have been taken back

    def begin_pass(self) -> None:
        if self._at_first_pass is None:
            self._at_first_pass = self._digests()
            self._rates_at_first_pass = self._rates()

    def follow(self, batches: Iterator[T]) -> Iterator[T]:
        """The batches of a pass from the resumed one on. Its first draw takes the work back."""
        first = list(islice(batches, 1))
        self._take_back(for_good=bool(first) or not self._run_had_ended)
        if first:
            yield first.pop()
            yield from batches

    def _take_back(self, for_good: bool) -> None:
        objects = self._objects
        now = self._digests()
        before = self._at_first_pass or {}
        reset = {part for part in now if now[part] == self._at_pass.get(_label(part))}
        changed = [p for p in self._resumed if p in reset or now.get(p) != before.get(p)]
        changed = [p for p in changed if now.get(p) != digest.of_state(self._resumed[p])]
        for name, key in changed:
            state = copy.deepcopy(self._resumed[name, key])
            stateful.load(objects.extra[name], state if key is _WHOLE else {key: state})
            log.info("Took back what the loop did to extra[%r] in finished passes.", name)
        schedulers = set(map(id, objects.state.schedulers))
        rates_moved = self._rates_at_first_pass not in (None, self._rates())
        self._rates_at_first_pass = None
        if rates_moved or any(id(objects.extra[name]) in schedulers for name, _ in changed):
            for group, options in self._groups:
                group.update(copy.deepcopy(options))
        # A run that had ended had also stepped its schedulers for this epoch.
        self._resumed = {
            part: state
            for part, state in self._resumed.items()
            if id(objects.extra[part[0]]) in schedulers and not for_good
        }
        self._at_first_pass = self._digests()
        self._at_pass = {}

    def _rates(self) -> int:
        return digest.of_state([group.get("lr") for group, _ in self._groups])

    def _parts(self) -> dict[_Part, Any]:
        return _parts_of(self._objects, self._objects.loop_state)

    def _digests(self) -> dict[_Part, int]:
        return {part: digest.of_state(state) for part, state in self._parts().items()}


def digests_of_sums(objects: LoopObjects) -> dict[str, int]:
    """Call as a pass begins. A sum is any short state in `extra`, since a loop may reset that."""
    names = [name for name in objects.sums if len(objects.dicts.get(name, ())) <= _MAX_SUMS]
    parts = _parts_of(objects, names).items()
    return {_label(part): digest.of_state(state) for part, state in parts if _is_short(state)}


def _is_short(state: object) -> bool:
    if isinstance(state, dict | list | tuple | deque):
        items = state.values() if isinstance(state, dict) else state
        return len(state) <= _MAX_SUMS and all(map(_is_short, items))
    return not isinstance(state, Tensor | np.ndarray) or math.prod(state.shape) <= _MAX_ELEMENTS


def _parts_of(objects: LoopObjects, names: Iterable[str]) -> dict[_Part, Any]:
    parts: dict[_Part, Any] = {}
    for name, state in objects.states_of(names).items():
        if name in objects.dicts:
            parts |= {(name, key): value for key, value in state.items()}
        else:
            parts[name, _WHOLE] = state
    return parts


def _label(part: _Part) -> str:
    return part[0] if part[1] is _WHOLE else repr(part)
