"""Maps a hand-written loop to guarded steps: one for each wrapped call, or as `watch` says."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lastgood.core.options import GuardOptions
from lastgood.runtime.controller import RunStatus
from lastgood.storage.folder import Folder
from lastgood.torch import distributed, rng
from lastgood.torch.batch import TorchBatch
from lastgood.torch.loop.checkpoint_io import LoopCheckpointIO
from lastgood.torch.loop.data_position import DataPosition
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.loop.watch import Watcher
from lastgood.torch.replay.runner import ReplayScript
from lastgood.torch.step.phase import StepPhase
from lastgood.torch.step.step_guard import StepGuard


class LoopEvents:
    """The front end for hand-written loops. Making one locks the folder.

    It expects `watch` until the first wrapped call shows that the loop has a step function.
    """

    def __init__(self, root: Folder, options: GuardOptions, objects: LoopObjects) -> None:
        self.position = DataPosition(objects)
        self._objects = objects
        self._diagnose = options.diagnose
        self._comm = distributed.current()
        self._checkpoint_io = LoopCheckpointIO(
            objects, self.position, self._comm, lambda: self.guard.overdue_schedulers()
        )
        self.guard: StepGuard = StepGuard(
            root, options, self._comm, lambda: objects.state, self._checkpoint_io
        )
        self._watcher: Watcher | None = Watcher(
            self.guard, objects.state, options.low_memory, self._end_step
        )
        self._intact = True  # False once a step was cut short in mid-update
        self.guard.on_update_outside_step = self._on_update_outside_step
        self.guard.open()

    def start(self, entry: Path | None) -> None:
        """Starts the run, from the checkpoint `entry` if there is one."""
        if entry:
            controller = self.guard.controller
            self._comm.on_all_ranks(lambda: self._checkpoint_io.load_for_resume(entry, controller))
        self.guard.start()
        if self._watcher:
            self._watcher.save_before_forward()

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one wrapped step."""
        guard = self.guard
        if self._watcher:
            self._watcher.stop()
            self._watcher = None
        if guard.phase is not StepPhase.IDLE:
            raise RuntimeError("A guarded step called another. Wrap only the outer one.")
        if guard.controller.status is RunStatus.NEW:
            guard.start()
        guard.rewind_schedulers()
        try:
            guard.begin()
            script = self._replay_script(fn, args, kwargs)
            guard.observe_backward()
            result = fn(*args, **kwargs)
            loss = _loss_in(result)
            if loss is not None:
                guard.add_loss(loss)
            self._end_step(TorchBatch([_as_batch(args, kwargs)]), script)
        except BaseException:
            self._cut_short()
            raise
        return result

    @torch.compiler.disable
    def watch(self, loss: Tensor) -> None:
        if self._watcher:
            self._watcher.ensure_step()
        elif self.guard.phase is StepPhase.IDLE:
            raise RuntimeError("This guard has a wrapped step, so call `watch` only inside that.")
        self.guard.add_loss(loss)

    @torch.compiler.disable
    def _on_update_outside_step(self, has_closure: bool) -> None:
        guard = self.guard
        if guard.phase is not StepPhase.IDLE:
            return
        if self._watcher is None:
            guard.warn_once("optimizer.step() ran outside of the wrapped step, and is unguarded.")
            return
        if not has_closure:
            guard.warn_once(
                "optimizer.step() ran with no guard.watch(loss) before it, and outside of any "
                "wrapped step. It is guarded, but its loss goes unchecked."
            )
        self._watcher.ensure_step()

    def end_open_step(self, interrupted: bool) -> bool:
        """Call ahead of the last save. Says whether the live state is whole."""
        self.guard.rewind_schedulers()
        if interrupted and self._watcher:
            self._watcher.undo_forward()
        self._cut_short()
        return self._intact

    def _end_step(self, batch: TorchBatch, script: ReplayScript | str) -> None:
        try:
            self._judge(batch, script)
        except BaseException:
            self.guard.discard()
            raise
        self.guard.checkpoint_boundary()

    def _judge(self, batch: TorchBatch, script: ReplayScript | str) -> None:
        self.guard.judge(batch, script)
        self.position.end_attempt()
        self._intact = True

    def _cut_short(self) -> None:
        """After an exception: takes the open step back, or keeps it if its update stands."""
        guard = self.guard
        with guard.controller.hold_signals():
            try:
                if guard.update_stands:
                    self._judge(TorchBatch(), "an exception cut the step short")
                elif guard.in_step:
                    self._intact = guard.abort()
            finally:
                guard.discard()

    def _replay_script(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ReplayScript | str:
        if not self._diagnose:
            return "it is turned off"
        given = [*args, *kwargs.values()]
        only_indices = all(isinstance(value, int | str | None) for value in given)
        if only_indices or any(isinstance(value, Iterator) for value in given):
            return "the step is not passed its batch, so a replay might draw more data"

        def run(_: int, batch: Any) -> Tensor | None:
            if len(args) == 1 and not kwargs:
                return _loss_in(fn(batch))
            return _loss_in(fn(*batch["args"], **batch["kwargs"]))

        device = self._objects.device
        generators = self._objects.generators
        return ReplayScript(run, [rng.capture(device, generators)], device, generators)


def _as_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return args[0] if len(args) == 1 and not kwargs else {"args": args, "kwargs": kwargs}


def _loss_in(result: object) -> Tensor | None:
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif isinstance(result, tuple | list):
        result = getattr(result, "loss", result[0] if result else None)
    else:
        result = getattr(result, "loss", result)
    if isinstance(result, float):
        return torch.tensor(result, dtype=torch.float64)
    return result if isinstance(result, Tensor) and result.numel() == 1 else None
