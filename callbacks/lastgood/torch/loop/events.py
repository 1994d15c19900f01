"""Attempts in a hand-written loop: one for each wrapped call, or as `watch` marks them out."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.options import GuardOptions
from lastgood.report import text
from lastgood.runtime.loop_guard import DataCursor
from lastgood.runtime.protocols import PreparedSave
from lastgood.storage.folder import Folder
from lastgood.torch import _compat, backward, rng
from lastgood.torch.batch import TorchBatch
from lastgood.torch.loop import checkpoint_io
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.loop.watch import Watcher
from lastgood.torch.replay.runner import ReplayScript
from lastgood.torch.state import TrainingState
from lastgood.torch.step.attempt import Attempt
from lastgood.torch.step.step_guard import Engine


class LoopEngine(Engine):
    """`watcher` stands by until the first wrapped call shows that the loop has a step function."""

    def __init__(self, root: Folder, settings: GuardOptions, belongings: LoopObjects) -> None:
        super().__init__(root, settings)
        self.belongings = belongings
        self.rng_at_pass: dict[str, Any] | None = None
        self.rng_at_resume: dict[str, Any] | None = None
        self.cursor = DataCursor()
        self.watcher: Watcher | None = Watcher(self)
        self._rng = rng.capture(belongings.device)
        self._sources: dict[str, Any] = {}
        self._intact = True
        self._in_call = False
        self.guard_optimizers(belongings.parts)

    def parts(self) -> TrainingState:
        return self.belongings.parts

    def start(self) -> None:
        super().start()
        if self.watcher:
            self.watcher.refresh()

    def begin(self) -> Attempt:
        self._hold_late_schedulers()
        return super().begin()

    def call(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one wrapped step."""
        if self._in_call:
            raise RuntimeError("A guarded step called another. Wrap only the outer one.")
        self.watcher = None
        if not self.run.started:
            self.start()
        attempt, script = self.begin(), self._script(fn, args, kwargs)
        self._in_call = True
        backward.listen(self.on_backward)
        try:
            result = fn(*args, **kwargs)
            if (loss := _loss_in(result)) is not None:
                attempt.findings.add_loss(loss)
            self.end(TorchBatch([_as_batch(args, kwargs)]), script)
        except BaseException:
            self._cut_short()
            raise
        finally:
            self._in_call = False
        return result

    @torch.compiler.disable
    def watch(self, loss: Tensor) -> None:
        if not self._in_call and self.watcher is None:
            raise RuntimeError("This guard has a wrapped step, so call `watch` only inside that.")
        # A replay runs the wrapped step with no attempt open.
        if attempt := (self.watcher.attempt() if self.watcher else self.attempt):
            attempt.findings.add_loss(loss)

    def end(self, window: TorchBatch, script: ReplayScript | str) -> None:
        self.signals.hold()
        backward.stop(self.on_backward)
        try:
            self.conclude(window, script)
            self._mark_end()
            self.run.settle()
        finally:
            self.signals.release()

    def wind_down(self, interrupted: bool) -> bool:
        self._hold_late_schedulers()
        if interrupted and self.watcher:
            self.watcher.interrupted()
        self._cut_short()
        self.signals.hold()
        self.stop()
        return self._intact

    def draft(self, detach: bool) -> PreparedSave:
        overdue = self.schedules.overdue()
        ranks = self.run.team.each(self._place)
        notes = {
            "format": checkpoint_io.FORMAT,
            "guard": self.run.dump(),
            "ranks": ranks,
            "overdue": [
                name for name, v in self.belongings.extra.items() if any(v is s for s in overdue)
            ],
        }
        checkpoint = self.belongings.state_dict(self._sources) | {"lastgood": notes}
        if self.inventory().sharded:
            return self.sharded_draft(checkpoint_io.FOLDER, *checkpoint_io.split(checkpoint))
        return self.file_draft(checkpoint_io.FILE, checkpoint, detach)

    def recall(self, entry: Path) -> dict[str, Any]:
        notes = self._load(checkpoint_io.read(entry, self.belongings), rolling_back=True)
        guard: dict[str, Any] = notes["guard"]
        return guard

    def read(self, entry: Path) -> None:
        saved, team = checkpoint_io.read(entry, self.belongings), self.run.team
        self.run.load(saved["lastgood"]["guard"])
        ranks = saved["lastgood"]["ranks"]
        place = ranks[team.rank % len(ranks)]
        saved["extra"] |= place["sources"]
        self._load(saved, rolling_back=False)
        self.cursor.resume(place["used"], self.run.step)
        if len(ranks) != team.size:
            self.run.warn(text.OTHER_WORLD, len(ranks), team.size)
        if team.rank < len(ranks):
            self.rng_at_pass, self.rng_at_resume = place["rng_at_pass"], place["rng"]
            rng.apply(place["rng"], self.belongings.device)

    def _place(self) -> dict[str, Any]:
        """What each process has of its own. Rank 0's loaders are in the checkpoint's `extra`."""
        return {
            "used": self.cursor.used,
            "rng": rng.storable(self._rng),
            "rng_at_pass": self.rng_at_pass and rng.storable(self.rng_at_pass),
            "sources": {} if self.run.team.leads else self._sources,
        }

    def _load(self, saved: dict[str, Any], rolling_back: bool) -> dict[str, Any]:
        notes: dict[str, Any] = saved["lastgood"]
        self.belongings.load_state_dict(saved, rolling_back)
        for name in notes["overdue"]:
            self._catch_up(self.belongings.extra.get(name))
        return notes

    def _script(
        self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> ReplayScript | str:
        given = [*args, *kwargs.values()]
        if not self.run.settings.diagnose:
            return "it is turned off"
        only_indices = all(isinstance(value, int | str | None) for value in given)
        if only_indices or any(isinstance(value, Iterator) for value in given):
            return "the step is not passed its batch, so a replay might draw more data"

        def run(_: int, batch: Any) -> Tensor | None:
            if len(args) == 1 and not kwargs:
                return _loss_in(fn(batch))
            return _loss_in(fn(*batch["args"], **batch["kwargs"]))

        device, generators = self.belongings.device, self.belongings.generators
        return ReplayScript(run, [rng.capture(device, generators)], device, generators)

    def _catch_up(self, scheduler: Any) -> None:
        """The checkpoint was written after the update, but before the loop stepped `scheduler`."""
        if scheduler is None or isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            return
        for optimizer in self.parts().optimizers:
            _compat.mark_stepped(optimizer)
        scheduler.step()

    @torch.compiler.disable(recursive=False)
    def _step(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Any = None, **kwargs: Any
    ) -> Any:
        watcher = self.watcher
        if watcher is None:
            if not self._in_call:
                self.warn_once(
                    "optimizer.step() ran outside of the wrapped step, and is unguarded."
                )
            return super()._step(optimizer, step, closure, **kwargs)
        if self.attempt is None and closure is None:
            self.warn_once(
                "optimizer.step() ran with no guard.watch(loss) before it, and outside of any "
                "wrapped step. It is guarded, but its loss goes unchecked."
            )
        attempt = self.attempt or watcher.attempt()
        result = super()._step(optimizer, step, closure, **kwargs)
        watcher.stepped(attempt)
        return result

    def _cut_short(self) -> None:
        """After an exception: takes the open attempt back, or keeps it if its update stands."""
        attempt = self.attempt
        try:
            if attempt and attempt.uncopied and not attempt.torn:
                self.conclude(TorchBatch(), "an exception cut the step short")
                self._mark_end()
            elif attempt:
                self._intact = self.abandon()
        finally:
            backward.stop(self.on_backward)
            self.signals.release()

    def _hold_late_schedulers(self) -> None:
        """The loop may have stepped them since the attempt that was rejected."""
        if self.run.last_incident:
            self.schedules.restore()

    def _mark_end(self) -> None:
        """Notes where the data and the random streams are. The loop moves them on before a step."""
        self._rng = rng.capture(self.belongings.device)
        self._sources = self.belongings.sources()
        self.rng_at_resume, self._intact = None, True
        self.cursor.attempt_ended()


def _as_batch(args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0] if len(args) == 1 and not kwargs else {"args": args, "kwargs": kwargs}


def _loss_in(result: Any) -> Tensor | None:
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif isinstance(result, tuple | list):
        result = getattr(result, "loss", result[0] if result else None)
    else:
        result = getattr(result, "loss", result)
    if isinstance(result, float):
        return torch.tensor(result, dtype=torch.float64)
    return result if isinstance(result, Tensor) and result.numel() == 1 else None
