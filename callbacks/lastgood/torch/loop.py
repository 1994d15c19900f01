"""Attempts in a hand-written loop: one for each wrapped call, or as `watch` marks them out."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.errors import check_format
from lastgood.run.guard import Cursor
from lastgood.run.settings import Settings
from lastgood.torch import backward, files, private, rng
from lastgood.torch.attempt import Attempt
from lastgood.torch.batch import Window
from lastgood.torch.belongings import Belongings
from lastgood.torch.engine import Engine
from lastgood.torch.parts import Parts
from lastgood.torch.replay import Script
from lastgood.torch.watch import Watcher

FORMAT = 1
_ENTRY = "state.pt"


class LoopEngine(Engine):
    """`watcher` stands by until the first wrapped call shows that the loop has a step function."""

    def __init__(self, root: Path, settings: Settings, belongings: Belongings) -> None:
        super().__init__(root, settings)
        self.belongings = belongings
        self.rng_at_pass: dict[str, Any] | None = None
        self.rng_at_resume: dict[str, Any] | None = None
        self.cursor = Cursor()
        self.watcher: Watcher | None = Watcher(self)
        self._rng = rng.capture(belongings.device)
        self._sources: dict[str, Any] = {}
        self._intact = True
        self._in_call = False
        self.guard_optimizers(belongings.parts)

    def parts(self) -> Parts:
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
                attempt.add_loss(loss)
            self.end(Window([_as_batch(args, kwargs)]), script)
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
            attempt.add_loss(loss)

    def end(self, window: Window, script: Script | str) -> None:
        self.signals.hold()
        backward.stop(self.on_backward)
        try:
            self.conclude(window, script)
            self._mark_end()
            self.run.settle(self.signals.take_request())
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

    def write(self, folder: Path) -> str:
        overdue = self.schedules.overdue()
        notes = {
            "format": FORMAT,
            "guard": self.run.dump(),
            "used": self.cursor.used,
            "rng": rng.storable(self._rng),
            "rng_at_pass": self.rng_at_pass and rng.storable(self.rng_at_pass),
            "overdue": [
                name for name, v in self.belongings.extra.items() if any(v is s for s in overdue)
            ],
        }
        return self.save_file(
            self.belongings.state_dict(self._sources) | {"lastgood": notes}, folder / _ENTRY
        )

    def recall(self, entry: Path) -> dict[str, Any]:
        saved = files.read(entry)
        self.belongings.load_state_dict(saved, rolling_back=True)
        for name in saved["lastgood"]["overdue"]:
            self._catch_up(self.belongings.extra.get(name))
        guard: dict[str, Any] = saved["lastgood"]["guard"]
        return guard

    def read(self, entry: Path) -> None:
        if entry.name != _ENTRY:
            raise ValueError(
                f"{entry} was not written by lastgood.torch.Guard. Use another `dirpath`."
            )
        saved = files.read(entry)
        notes = saved["lastgood"]
        check_format(notes.get("format"), FORMAT, entry)
        if problem := self.belongings.misfit(saved):
            raise ValueError(
                f"The checkpoint {entry} does not fit what the Guard was given: {problem}. Build "
                "the model as that run did, or use another `dirpath`."
            )
        self.run.load(notes["guard"])
        self.belongings.load_state_dict(saved)
        for scheduler in (self.belongings.extra.get(name) for name in notes["overdue"]):
            self._catch_up(scheduler)
        self.cursor.resume(notes["used"], self.run.step)
        self.rng_at_pass, self.rng_at_resume = notes["rng_at_pass"], notes["rng"]
        rng.apply(notes["rng"], self.belongings.device)

    def resume_line(self, root: Path) -> str:
        return f"guard.restore(), with Guard({str(root)!r}, model, optimizer)"

    def _script(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Script | str:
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
        return Script(run, [rng.capture(device, generators)], device, generators)

    def _catch_up(self, scheduler: Any) -> None:
        """The checkpoint was written after the update, but before the loop stepped `scheduler`."""
        if scheduler is None or isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            return
        for optimizer in self.parts().optimizers:
            private.mark_stepped(optimizer)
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
                self.conclude(Window(), "an exception cut the step short")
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
