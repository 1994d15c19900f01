"""Lets a resumed loop draw the order of its data as it did before.

A loop may shuffle by itself, ahead of a pass or in the generator that makes the batches. A resume
runs that code again for each pass up to its own, so the random streams are put where they were.
"""

import logging
from collections.abc import Sequence

from lastgood.runtime.capture import RandomStream
from lastgood.storage.schema import StoredPassDraws

_MAX_KEPT = 3 * 2**18  # bytes of states for earlier passes, which a shuffle in place builds on

log = logging.getLogger("lastgood")


class OwnOrder:
    """The streams' states by the index of the pass, at two points that a resume puts them back to.

    "Ahead" is where the loop's work for a pass begins, and "start" where it calls `steps`.

    Args:
        streams: Those that a checkpoint resumes. Their states are text.
    """

    def __init__(self, streams: Sequence[RandomStream]) -> None:
        self._streams = streams
        self.load([])

    def load(self, stored: Sequence[StoredPassDraws]) -> None:
        """Call once the streams have the checkpoint's states, and those are noted elsewhere."""
        self._ahead = {each["index"]: each["ahead"] for each in stored}
        self._starts = {each["index"]: each["start"] for each in stored}
        self.await_pass(0)

    def await_pass(self, index: int) -> None:
        """Call where the loop's work for that pass begins: at the start, or after the last one."""
        self._write(self._ahead.get(index, {}))
        self._waiting_from = self._read()

    def begin_pass(self, index: int, data: object, used: int) -> None:
        """For a new pass over `data`. A checkpoint would now be resumed in the pass `used`."""
        now = self._read()
        drawn = self._drawn_ahead(now)
        is_lazy = not (_is_loader(data) or hasattr(data, "__getitem__"))  # it may shuffle yet
        self._starts[index] = now if is_lazy else {name: now[name] for name in drawn}
        if drawn:
            self._ahead[index] = drawn
        needed = {0, used, index - 1, index}
        self._starts = {i: states for i, states in self._starts.items() if i in needed}
        size = sum(len(state) for states in self._ahead.values() for state in states.values())
        if _is_loader(data) or size > _MAX_KEPT:
            self._ahead = {i: states for i, states in self._ahead.items() if i in needed}

    def repeat_pass(self, index: int, data: object, is_used: bool) -> None:
        """For a pass that had begun before the resume. `is_used`: it is the one that goes on."""
        start, now = self._starts.get(index, {}), self._read()
        differs = any(start[name] != now[name] for name in start.keys() & self._drawn_ahead(now))
        if differs and is_used and not _is_loader(data):
            log.warning(
                "Ahead of the resumed pass, the loop has drawn other random numbers than it did "
                "before. If it shuffles there, this pass has another order. Do the same work "
                "between all passes, or seed the order by the epoch."
            )
        self._write(start)

    def dump(self, used: int) -> list[StoredPassDraws]:
        """For a checkpoint that is resumed in that pass."""
        starts = {index: self._starts[index] for index in {0, used} if self._starts.get(index)}
        return [
            {"index": index, "ahead": self._ahead.get(index, {}), "start": starts.get(index, {})}
            for index in sorted({*self._ahead, *starts})
            if index <= used
        ]

    def _drawn_ahead(self, now: dict[str, str]) -> dict[str, str]:
        """Ends the wait for a pass. Gives the earlier states of the streams that moved in it."""
        before, self._waiting_from = self._waiting_from, {}
        return {name: state for name, state in before.items() if state != now[name]}

    def _read(self) -> dict[str, str]:
        return {stream.name: stream.read() for stream in self._streams}

    def _write(self, states: dict[str, str]) -> None:
        for stream in self._streams:
            if stream.name in states:
                stream.write(states[stream.name])


def _is_loader(data: object) -> bool:
    """Also within a progress bar. A loader draws its own order, which builds on no earlier one."""
    return hasattr(getattr(data, "iterable", data), "dataset")
