"""The public face of the plain PyTorch guard."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from lastgood.core.options import OnIncident, validate_options
from lastgood.core.policy import Policy
from lastgood.runtime.loop_guard import LoopGuard
from lastgood.storage import runs
from lastgood.torch import rng
from lastgood.torch.loop.events import LoopEngine
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.protect import protect

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("lastgood")


class Guard(LoopGuard):
    """Checks every step of a hand-written PyTorch or Fabric loop, and keeps its last finite state.

    Args:
        dirpath: The folder for checkpoints and the incident journal.
        model: The model.
        optimizer: Its optimizer, or a list of them.
        extra: More things to save and resume, by name: whatever has `state_dict`, generators, and
            dicts of plain values. Schedulers, scalers and modules are also rolled back.
        policy: When to skip, roll back and halt. By default `Policy()`.
        diagnose: Whether an incident may be traced to its origin.
        ignore: `fnmatch` patterns for tensors that may hold NaN or Inf.
        every_n_train_steps: Attempts between checkpoints. None: timed to cost under about 1% of
            the run. 0: no periodic ones.
        keep: How many checkpoints stay, besides the newest confirmed one.
        on_incident: Called with each `Incident` once it is journaled.
        low_memory: Keep no second copy of the state on the device, at a cost when a step fails.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        extra: Mapping[str, Any] | None = None,
        policy: Policy | None = None,
        diagnose: bool = True,
        ignore: Iterable[str] = (),
        every_n_train_steps: int | None = None,
        keep: int = 3,
        on_incident: OnIncident | None = None,
        low_memory: bool = False,
    ) -> None:
        settings = validate_options(
            policy, diagnose, ignore, every_n_train_steps, keep, on_incident, low_memory
        )
        belongings = LoopObjects(model, optimizer, extra)
        self._engine = LoopEngine(runs.locate(dirpath), settings, belongings)
        super().__init__(self._engine.run, self._engine.cursor)

    def restore(self) -> bool:
        """Loads the newest checkpoint, random streams included, and says whether there was one."""
        with self._resume_point() as entry:
            if entry:
                self._run.team.each(lambda: self._engine.read(entry))
            self._engine.start()
        return entry is not None

    def wrap(self, fn: Callable[P, T]) -> Callable[P, T]:
        """`fn`, guarded. It runs the forward pass, the backward pass and `optimizer.step()`.

        A rejected call changes nothing, and still returns what `fn` returned.
        """
        if not callable(fn):
            raise TypeError(f"`wrap` takes the training step, a function, not {fn!r}.")

        @functools.wraps(fn, updated=())
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            self._require_open()
            result: T = self._engine.call(fn, args, kwargs)
            return result

        return guarded

    def watch(self, loss: Tensor) -> Tensor:
        """For a loop with no step function: call this before each backward pass.

        The optimizer's own `step` is then guarded. Returns `loss`.
        """
        self._require_open()
        if not isinstance(loss, Tensor):
            raise TypeError(f"`watch` takes the loss as a tensor, not {type(loss).__name__}.")
        self._engine.watch(loss)
        return loss

    def protect(self, saver: Callable[P, T]) -> Callable[P, T | bool]:
        """A save function that refuses a corrupt state, and then returns False."""
        return protect(saver, self._run)

    def _wind_down(self, interrupted: bool) -> bool:
        return self._engine.wind_down(interrupted)

    def _pass_over(self, data: Iterable[Any]) -> None:
        # A loader's shuffling is put back from the checkpoint, with no need to read its epochs.
        if not hasattr(data, "dataset"):
            super()._pass_over(data)

    def _batches(self, data: Iterable[T], start: int) -> Iterator[T]:
        engine, generators = self._engine, rng.generators_of([data])
        device, resumed = engine.belongings.device, engine.rng_at_resume
        engine.rng_at_resume = None
        if any(data is value for value in engine.belongings.extra.values()):
            batches = iter(data)  # it has resumed by itself
            if resumed and start:
                rng.apply(resumed, device)
            return batches
        if not (resumed and start and engine.rng_at_pass):
            engine.rng_at_pass = rng.capture(device, generators)
            return super()._batches(data, start)

        if getattr(data, "persistent_workers", False):
            log.warning("The resume is not exact for random augmentation in persistent workers.")
            if self._cursor.passes > 1:
                iter(data)  # starting the workers draws a seed, which later passes do not
        rng.apply(engine.rng_at_pass, device, generators)
        batches = super()._batches(data, start)
        rng.apply(resumed, device)
        return batches
