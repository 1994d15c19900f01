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
from lastgood.torch import backward, files, held, private, rng
from lastgood.torch.batch import Window
from lastgood.torch.belongings import Belongings
from lastgood.torch.engine import Engine
from lastgood.torch.parts import Parts
from lastgood.torch.replay import Script

FORMAT = 1
_ENTRY = "state.pt"
_WATCHED = "a loop under `watch` has no step function to replay; use `wrap` to find the origin"


class LoopEngine(Engine):
    """Between steps an attempt stays open, since `watch` comes only after the forward pass."""

    def __init__(self, root: Path, settings: Settings, belongings: Belongings) -> None:
        super().__init__(root, settings)
        self.belongings = belongings
        self.rng_at_pass: dict[str, Any] | None = None
        self.rng_at_resume: dict[str, Any] | None = None
        self.intact = True
        self.cursor = Cursor()
        self._rng = rng.capture(belongings.device)
        self._sources: dict[str, Any] = {}
        self._mode: str | None = None
        self._wrapped = self._watching = self._replaying = False

    def parts(self) -> Parts:
        return self.belongings.parts

    def start(self) -> None:
        super().start()
        self.await_watch()

    def await_watch(self) -> None:
        if self._mode != "wrap":
            self.begin(schedules=False)

    def call(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one wrapped step."""
        if self._wrapped:
            raise RuntimeError("A guarded step called another. Wrap only the outer one.")
        first, self._mode = self._mode is None, "wrap"
        if not self.run.started:
            self.start()
        elif first:
            # The user may have loaded other weights since `restore`.
            self.run.rules.require_clean(self.suspects(), "The starting state")
            self.run.rebase()
        self._hold_late_schedulers()
        attempt = self.begin()
        script = self._script(fn, args, kwargs)
        self._wrapped = True
        backward.listen(self.on_backward)
        try:
            result = fn(*args, **kwargs)
            self.signals.hold()
            if (loss := _loss_in(result)) is not None:
                attempt.add_loss(loss)
        except BaseException:
            self.cut_short()
            raise
        finally:
            self._wrapped = False
            backward.stop(self.on_backward)
        self._end(Window([_as_batch(args, kwargs)]), script)
        return result

    @torch.compiler.disable
    def watch(self, loss: Tensor) -> None:
        if self._replaying:
            return
        if not self._wrapped:
            self._watch_loop()
        assert self.attempt is not None
        self.attempt.add_loss(loss)

    def cut_short(self) -> None:
        """After an exception: takes the open attempt back, or keeps it if its update stands."""
        attempt = self.attempt
        try:
            if attempt and attempt.uncopied and not attempt.torn:
                self.conclude(Window(), "an exception cut the step short")
                self._mark_end()
            elif attempt and (self._wrapped or self._watching or attempt.offered):
                self.intact = self.abandon()
        finally:
            self._watching = False
            backward.stop(self.on_backward)
            self.signals.release()

    def wind_down(self, interrupted: bool) -> bool:
        self._hold_late_schedulers()
        if interrupted and self._mode == "watch":
            self._watching = True  # a forward pass may have run
        self.cut_short()
        self.signals.hold()
        self.stop()
        return self.intact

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
        if all(isinstance(v, int | str | None) for v in given) or any(
            isinstance(v, Iterator) for v in given
        ):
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
        if self._wrapped or self.attempt is None:
            return super()._step(optimizer, step, closure, **kwargs)
        if not self._watching:
            if closure is None:
                self.warn_once(
                    "optimizer.step() ran with no guard.watch(loss) before it, and outside of any "
                    "wrapped step. It is guarded, but its loss goes unchecked."
                )
            self._watch_loop()
        attempt, parts = self.attempt, self.parts()
        result = super()._step(optimizer, step, closure, **kwargs)
        if not parts.scalers and len(attempt.offered) >= len(parts.optimizers):
            self._end(Window(), _WATCHED)
        return result

    @torch.compiler.disable
    def _watch_loop(self) -> None:
        if self._mode is None:
            for scaler in self.parts().scalers:
                # On an overflow it never calls the optimizer, so the attempt ends with its update.
                self._patches.wrap(scaler, "update", self._scaler_update)
        self._mode = "watch"
        attempt = self.attempt or self.begin(schedules=False)
        if not self.run.started:
            # The run starts from the state before the forward pass that has just been made.
            after = held.before_forward(attempt.inventory, everything=False)
            attempt.undo()
            super().start()
            after.restore()
        if not self._watching:
            self._hold_late_schedulers()
            self.schedules.hold(self.parts())
        elif attempt.gradients_were_bad and not self.parts().scalers:
            attempt.read_gradients()
            if not attempt.gradients_were_bad:
                self.warn_once(
                    "Bad gradients were dropped without a call to optimizer.step(). If a "
                    "GradScaler did that, pass it in `extra=`."
                )
                self._end(Window(), _WATCHED)
        self._watching = True
        backward.listen(self.on_backward)

    def _scaler_update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        if self._watching and not self._wrapped:
            self._end(Window(), _WATCHED)

    def _hold_late_schedulers(self) -> None:
        """The loop may have stepped them since the attempt that was rejected."""
        if self.run.last_incident:
            self.schedules.restore()

    @torch.compiler.disable
    def _end(self, window: Window, script: Script | str) -> None:
        self.signals.hold()
        self._watching = False
        backward.stop(self.on_backward)
        try:
            self._replaying = True
            self.conclude(window, script)
            self._mark_end()
            self.run.settle(self.signals.take_request())
        finally:
            self._replaying = False
            if self._mode == "watch":
                self.begin(schedules=False)
            self.signals.release()

    def _mark_end(self) -> None:
        """Notes where the data and the random streams are. The loop moves them on before a step."""
        self._rng = rng.capture(self.belongings.device)
        self._sources = self.belongings.sources()
        self.rng_at_resume = None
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
