"""Takes back what a resumed loop does again as it runs through the passes that were finished."""

import copy
import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

from lastgood.torch import digest
from lastgood.torch.checkpoint.host_copy import HostCopy
from lastgood.torch.loop.objects import LoopObjects

T = TypeVar("T")

_Part = tuple[str, Any]  # a name in `extra`, and for a dict one of its keys
_WHOLE = object()

log = logging.getLogger("lastgood")


class RepeatedWork:
    """Holds `extra` and the rates as they were resumed, until the loop is back where it was saved.

    Only what changes after the first pass has begun is put back. An earlier change is deliberate.
    """

    def __init__(self, objects: LoopObjects, run_had_ended: bool) -> None:
        self._objects = objects
        self._run_had_ended = run_had_ended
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
        changed = [part for part in self._resumed if now.get(part) != before.get(part)]
        for name, key in changed:
            state = copy.deepcopy(self._resumed[name, key])
            objects.load_extra(name, state if key is _WHOLE else {key: state})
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

    def _rates(self) -> int:
        return digest.of_state([group.get("lr") for group, _ in self._groups])

    def _parts(self) -> dict[_Part, Any]:
        objects = self._objects
        parts: dict[_Part, Any] = {}
        for name, state in objects.states_of(objects.loop_state).items():
            if name in objects.dicts:
                parts |= {(name, key): value for key, value in state.items()}
            else:
                parts[name, _WHOLE] = state
        return parts

    def _digests(self) -> dict[_Part, int]:
        return {part: digest.of_state(state) for part, state in self._parts().items()}
