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
    """The streams' states ahead of the passes over the data, by the index of the pass.

    Args:
        streams: Those that a checkpoint resumes. Their states are text.
    """

    def __init__(self, streams: Sequence[RandomStream]) -> None:
        self._streams = streams
        self.load([])

    def await_pass(self, index: int) -> None:
        """Call where the loop's work for that pass begins: at the start, or after the last one."""
        self._write(self._ahead.get(index, {}))
        self._waiting_from = self._read()

    def begin_pass(self, index: int, data: object, used: int) -> None:
        """For a new pass over `data`. A checkpoint would now be resumed in the pass `used`."""
        is_loader = hasattr(data, "dataset")  # whose order builds on no earlier one
        may_shuffle = not (is_loader or hasattr(data, "__getitem__"))
        now = self._read()
        drawn = {name: state for name, state in self._waiting_from.items() if state != now[name]}
        self._waiting_from = {}
        self._starts[index] = now if may_shuffle else {name: now[name] for name in drawn}
        if drawn:
            self._ahead[index] = drawn
        size = sum(len(state) for states in self._ahead.values() for state in states.values())
        pruned = [self._starts, self._ahead] if is_loader or size > _MAX_KEPT else [self._starts]
        for record in pruned:
            for spare in record.keys() - {0, used, index - 1, index}:
                del record[spare]

    def repeat_pass(self, index: int, is_used: bool) -> None:
        """For a pass that had begun before the resume. `is_used`: it is the one that goes on."""
        start, now = self._starts.get(index, {}), self._read()
        drawn = [name for name, state in self._waiting_from.items() if state != now[name]]
        if is_used and any(start.get(name, now[name]) != now[name] for name in drawn):
            log.warning(
                "Ahead of the resumed pass, the loop has drawn other random numbers than it did "
                "before. If it shuffles there, this pass has another order. Do the same work "
                "between all passes, or seed the order by the epoch."
            )
        self._waiting_from = {}
        self._write(start)

    def dump(self, used: int) -> list[StoredPassDraws]:
        """For a checkpoint that is resumed in that pass."""
        starts = {index: self._starts[index] for index in {0, used} if self._starts.get(index)}
        return [
            {"index": index, "ahead": self._ahead.get(index, {}), "start": starts.get(index, {})}
            for index in sorted({*self._ahead, *starts})
            if index <= used
        ]

    def load(self, stored: Sequence[StoredPassDraws]) -> None:
        """Call once the streams have the checkpoint's states, and those are noted elsewhere."""
        self._ahead = {each["index"]: each["ahead"] for each in stored}
        self._starts = {each["index"]: each["start"] for each in stored}
        self.await_pass(0)

    def _read(self) -> dict[str, str]:
        return {stream.name: stream.read() for stream in self._streams}

    def _write(self, states: dict[str, str]) -> None:
        for stream in self._streams:
            if stream.name in states:
                stream.write(states[stream.name])
