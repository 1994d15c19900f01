"""Finds the points of a hand-written loop from which a resume neither loses nor repeats its work.

A loop may step a scheduler, update an average or count after a step has returned. All of that is
done when it comes back for a batch, so there is where such a loop is saved.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lastgood.runtime.distributed import Communicator
from lastgood.runtime.run_state import RunStatus
from lastgood.storage.schema import TorchRank
from lastgood.torch import digest
from lastgood.torch.loop.data_position import DataPosition
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.loop.repeated_work import RepeatedWork
from lastgood.torch.step.step_guard import StepGuard

T = TypeVar("T")

_END: Any = object()
_FIRST_STEPS = 2  # after which the loop is watched. It takes two to tell a per-step scheduler


@dataclass
class _Probe:
    """The state at the end of a step, to see whether the loop changes it before the next."""

    state: int
    rng_moved: bool = False


class BetweenSteps:
    """Defers saves to the loop's next batch, if the loop has state of its own to bring up to date.

    It has if `extra` holds more than loaders, scalers and per-step schedulers. Otherwise it is
    watched after its first steps, its first pass and each save, and a save that came too early is
    made again.

    Args:
        on_draw_within_step: Is called if the loop comes back for a batch with a step still open.
    """

    def __init__(
        self,
        guard: StepGuard,
        objects: LoopObjects,
        position: DataPosition,
        comm: Communicator,
        on_draw_within_step: Callable[[], None],
    ) -> None:
        self._on_draw_within_step = on_draw_within_step
        self._guard = guard
        self._run = guard.run
        self._objects = objects
        self._position = position
        self._comm = comm
        self._step_thread = threading.get_ident()
        self._draw_thread: int | None = None  # while a pass is open
        self._seen_to_work = False
        self._repeated: RepeatedWork | None = None  # from a resume to its first step
        self.start()

    def resume(self, saved: TorchRank) -> None:
        """Call once a checkpoint with this position is loaded, ahead of `start`."""
        self._repeated = RepeatedWork(self._objects, saved) if saved["used"] else None

    def start(self) -> None:
        """Call when the run starts or resumes."""
        self._steps = 0
        self._probe: _Probe | None = None
        self._has_ended_a_pass = False
        self._plain_at_start = self._plain_state()
        self._works_ahead = False
        # Several ranks must first agree, which they do at their first step.
        self._works = self._comm.world_size == 1 and self._has_work()
        self._set_deferral(possible=False)

    def before_step(self, wrapped: bool) -> None:
        """Call as a wrapped step begins, or ahead of the checkpoint boundary of a watched one.

        Without `Guard.steps`, a wrapped call stands for the loop's next batch.
        """
        self._repeated = None
        self._step_thread = threading.get_ident()
        in_pass = self._draw_thread == self._step_thread
        if self._steps == 0:
            # A loop that counts or collects data ahead of a step would do so twice in a resume.
            ahead = not in_pass and self._plain_state() != self._plain_at_start
            self._works_ahead = any(self._comm.all_gather(ahead))
            self._works = any(self._comm.all_gather(self._has_work()))
        self._set_deferral(in_pass or (wrapped and not self._works_ahead))
        if not in_pass and wrapped and not self._works_ahead and self.is_at_rest():
            self._rest(None, has_left=False, is_last=False)

    def after_step(self) -> None:
        """Call after the step's checkpoint boundary."""
        self._steps += 1
        saved = self._run.saves.is_current and not self._guard.is_unsettled
        saved_early = saved and not self._defers
        is_watched = self._steps <= _FIRST_STEPS or saved_early
        self._probe = _Probe(self._live_state()) if is_watched and self._can_defer else None

    def begin_pass(self) -> None:
        """Call ahead of starting the loader, which draws random numbers."""
        if self._probe:
            self._probe.rng_moved |= self._position.rng_has_moved()
        if self._repeated:
            self._repeated.begin_pass()

    def follow(self, data: Iterable[T], batches: Iterator[T], start: int) -> Iterator[T]:
        """Those of `data` from index `start` on, with what is due done ahead of each."""
        position = self._position
        previous = position.cursor.previous_pass
        length = previous.batches if previous else 0
        if isinstance(data, Sized) and not (previous and previous.cut_short):
            # A loader over a stream has the method, but no length.
            with suppress(TypeError, NotImplementedError):
                length = len(data)
        if self._repeated:
            batches = self._repeated.follow(batches)
        index = start
        try:
            while True:
                self._draw_thread = threading.get_ident()
                if self._guard.attempt and self._draw_thread == self._step_thread:
                    self._on_draw_within_step()
                if (self._works or self._probe or not index) and self.is_at_rest():
                    is_last = 0 < length - index <= position.batches_in_attempt
                    batch = self._draw(batches, is_first=index == start, is_last=is_last)
                else:
                    batch = next(batches, _END)
                if batch is _END:
                    self._end_pass()
                    return
                yield batch
                index += 1
        finally:
            self._draw_thread = None

    def end(self, error: BaseException | None) -> bool:
        """Call ahead of the last save. Says whether the state has changed since the last step."""
        position = self._position
        if self._run.state.status is not RunStatus.RUNNING:
            return False
        if error is None:
            position.stage = position.stage or "ended"
            return self._defers or bool(self._probe and self._probe.state != self._live_state())
        if position.stage == "next batch":
            position.undo_work_ahead()
        elif self._defers and self._may_have_work_left():
            position.stage = "interrupted"
        return False

    def is_at_rest(self) -> bool:
        """Whether this is the thread that trains, between two steps of a run."""
        return (
            self._run.state.is_training
            and not self._guard.attempt
            and threading.get_ident() == self._step_thread
        )

    def _draw(self, batches: Iterator[T], is_first: bool, is_last: bool) -> T:
        if self._probe and not is_first and self._position.rng_has_moved():
            self._seen_to_work = self._probe.rng_moved = True
        move_to_draw = self._position.mark()
        try:
            batch = next(batches, _END)
        except Exception:
            move_to_draw()
            raise
        # At the end of a pass, the loop's work for the epoch is still to come.
        has_batch = batch is not _END
        if self._defers and not (has_batch or is_first):
            move_to_draw()
            self._position.stage = None
        if self._probe or self._run.saves.has_deferred:
            has_batch = all(self._comm.all_gather(has_batch))
        if has_batch:
            previous = self._position.cursor.previous_pass
            # A resume cannot know that the loop would have left its pass just there.
            self._rest(move_to_draw, is_first and bool(previous and previous.cut_short), is_last)
        return cast(T, batch)

    def _rest(self, move_to_draw: Callable[[], None] | None, has_left: bool, is_last: bool) -> None:
        """Call at the loop's next batch. `move_to_draw` goes to the position before its draw."""
        too_early = self._probe is not None and self._review(self._probe, has_left)
        self._set_deferral(possible=True)
        # Any loop may have worked between two passes, and a last save would hold that work.
        if move_to_draw and (self._defers or not self._position.cursor.drawn):
            move_to_draw()
        if not self._defers:
            return
        self._position.stage = "next batch"
        if is_last:
            self._guard.settle()
        self._guard.rewind_schedulers()
        self._run.rest(too_early, is_last)

    def _end_pass(self) -> None:
        if self.is_at_rest():
            self._guard.settle()  # ahead of the loop's validation and its per-epoch schedulers
        is_first = not self._has_ended_a_pass and self._steps > 0
        self._has_ended_a_pass |= is_first
        unknown = not (self._works or self._probe) and self._comm.world_size == 1
        if is_first and unknown and self.is_at_rest():
            self._probe = _Probe(self._live_state())

    def _review(self, probe: _Probe, has_left: bool) -> bool:
        """Ends the watch on the loop. Says whether the last step was saved too early."""
        self._probe = None
        saved_early = self._run.saves.is_current
        moved = probe.state != self._live_state()
        moved |= saved_early and (probe.rng_moved or has_left)
        self._seen_to_work |= moved
        verdicts = self._comm.all_gather((moved, self._has_work()))
        self._works = any(works for _, works in verdicts)
        return saved_early and any(moved for moved, _ in verdicts)

    def _set_deferral(self, possible: bool) -> None:
        self._can_defer = possible
        self._defers = self._works and possible
        self._run.await_rest(self._defers)

    def _has_work(self) -> bool:
        used = self._position.cursor.used
        # In passes of one batch, a per-epoch scheduler moves at every step too.
        known = self._guard.schedulers.per_step() if used is None or used[1] > 1 else []
        # A resume makes up for their last step, which takes no metric.
        made_up = {id(s) for s in known if not isinstance(s, ReduceLROnPlateau)}
        return self._seen_to_work or any(
            id(value) not in made_up for value in self._objects.loop_state.values()
        )

    def _may_have_work_left(self) -> bool:
        """A scheduler that has sat out a step has nothing to do until the end of the pass."""
        objects = self._objects
        only_schedulers = len(objects.loop_state) == len(objects.state.schedulers)
        within_pass = self._steps >= _FIRST_STEPS and not self._position.cursor.exhausted
        return self._seen_to_work or not (only_schedulers and within_pass)

    def _live_state(self) -> int:
        state = self._objects.state
        optimizers = () if state.schedulers else state.optimizers
        rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
        return digest.of_state([self._guard.inventory.digest(), rates])

    def _plain_state(self) -> int:
        return digest.of_state(self._objects.states_of(self._objects.state.extra))
