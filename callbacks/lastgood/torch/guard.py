"""The public guard for plain PyTorch and Fabric."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from lastgood.core import settings
from lastgood.core.incident import Incident
from lastgood.core.loss_argument import Default, Loss, check_loss_argument
from lastgood.core.options import OnIncident, validate_options
from lastgood.core.policy import Policy
from lastgood.runtime.guarded_method import in_place_of
from lastgood.runtime.loop_guard import LoopGuard
from lastgood.storage import runs
from lastgood.torch import _compat
from lastgood.torch.loop.events import LoopEvents
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.loop.protect import protect
from lastgood.torch.loop.wrapped import WrappedFunction

P = ParamSpec("P")
T = TypeVar("T")


class Guard(LoopGuard):
    """Checks every step of a hand-written PyTorch or Fabric loop, and keeps its last finite state.

    Args:
        dirpath: The folder for checkpoints and the incident journal.
        model: The model.
        optimizer: Its optimizer, or a list of them.
        extra: More things to save and resume, by name: whatever has `state_dict`, generators, and
            dicts of plain values. Schedulers, scalers and modules are also rolled back.
        policy: When to skip, roll back and halt: a `Policy`, or a mapping of its arguments.
        diagnose: Whether an incident may be traced to its origin.
        ignore: `fnmatch` patterns for tensors that may hold NaN or Inf.
        every_n_train_steps: Attempts between checkpoints. None: timed to cost under about 1% of
            the run. 0: no periodic ones.
        keep: How many checkpoints stay, besides the newest confirmed one.
        on_incident: Called with each `Incident` once it is journaled.
        low_memory: Keep no second copy of the state on the device, at a cost when a step fails.
        late: Under a fused optimizer, leave the veto to the device and read it at the next step.

    Raises:
        FolderInUse: Another live run holds `dirpath`.
        TypeError, ValueError: An argument is wrong. The message names it.

    Example:
        >>> import torch
        >>> from lastgood.torch import Guard
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> def train_step(batch):
        ...     optimizer.zero_grad()
        ...     model(batch).square().mean().backward()
        ...     optimizer.step()
        >>> batches = [torch.ones(8, 4), torch.full((8, 4), torch.nan), torch.ones(8, 4)]
        >>> with Guard("runs/a", model, optimizer) as guard:
        ...     step = guard.wrap(train_step)
        ...     for _, batch in guard.steps(batches):
        ...         step(batch)
        >>> guard.counters["lastgood/skips"]
        1

        The methods' examples go on from here, with a new guard:

        >>> guard = Guard("runs/b", model, optimizer)
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        extra: Mapping[str, Any] | None = None,
        policy: Policy | Mapping[str, Any] | None = None,
        diagnose: bool = True,
        ignore: Iterable[str] = (),
        every_n_train_steps: int | None = None,
        keep: int = 3,
        on_incident: OnIncident | None = None,
        low_memory: bool = False,
        late: bool = False,
    ) -> None:
        options = validate_options(
            policy, diagnose, ignore, every_n_train_steps, keep, on_incident, low_memory, late
        )
        self._objects = LoopObjects(model, optimizer, extra)
        self._events = LoopEvents(runs.locate(dirpath), options, self._objects)
        self._must_save = False
        super().__init__(self._events.guard.run, self._events.position.cursor)

    @property
    def step(self) -> int:
        """The index of the next attempt. Rejected ones count, as does a wrapped micro-batch."""
        return self._events.guard.step + self._micro_batches_done

    @property
    def last_incident(self) -> Incident | None:
        """The incident of the last attempt. None if that was healthy, or was a micro-batch."""
        return None if self._micro_batches_done else self._events.guard.last_incident

    def restore(self, *, lr: float | None = None) -> bool:
        """Loads the newest checkpoint, random streams included, and says whether there was one.

        The checkpoint's hyper-parameters replace the optimizer's, with a warning if they differ.
        If the model and the optimizer are those of a newer save that `protect` has passed, they
        stay, and the run goes on from there.

        Args:
            lr: A new base learning rate for the first parameter group. The other groups and the
                schedule are scaled with it. It has no effect if there is no checkpoint.

        Raises:
            RuntimeError: All of the run's checkpoints are damaged.
            ValueError: The state to start from holds NaN.

        Example:
            >>> guard.restore()
            False
            >>> with Guard("runs/a", model, optimizer) as resumed:
            ...     resumed.restore(lr=1e-4), resumed.step
            (True, 3)
        """
        lr = settings.check_rate("lr", lr)
        with self._resuming(self._events.guard.inventory.digest) as source:
            self._events.start(source, lr)
        return source is not None

    def wrap(self, fn: Callable[P, T], *, loss: Loss = Default.FIND) -> Callable[P, T]:
        """`fn`, guarded. It runs the forward pass, the backward pass and `optimizer.step()`.

        A rejected call changes nothing, and still returns what `fn` returned. If NaN made `fn`
        raise, it returns a result of the usual form with NaN for each number.

        Args:
            fn: The training step, or one micro-batch of it.
            loss: A key, a position among the results, or a function of them. It is needed only if
                the loss goes into no `backward` call. None if no result is to be taken for one.

        Returns:
            A function with `fn`'s arguments and results. It raises `TrainingHalted` at a halt.
            Its first call raises `ValueError` or `OSError` if the run could not be resumed,
            and the 1,024th in a row that only accumulates gradients raises `RuntimeError`.

        Raises:
            TypeError: `fn` is not a function, or `loss` is none of those forms.

        Example:
            >>> step = guard.wrap(train_step)
            >>> step(torch.full((8, 4), torch.nan))
            >>> guard.last_incident.action
            'skip'
        """
        if not callable(fn):
            raise TypeError(f"`wrap` takes the training step, a function, not {fn!r}.")
        check_loss_argument(loss)
        wrapped = WrappedFunction(fn, loss)

        @functools.wraps(fn, updated=())
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            self._require_open()
            result: T = self._events.call(wrapped, args, kwargs)
            return result

        _compat.keep_out_of_saves(getattr(fn, "__self__", None))
        return in_place_of(fn, guarded)

    def watch(self, loss: Tensor) -> Tensor:
        """Guards a loop that has no step function. Call it before each backward pass.

        The optimizer's own `step` is then guarded, and raises `TrainingHalted` at a halt.

        Args:
            loss: The loss of this batch or micro-batch, before any scaling.

        Returns:
            `loss`.

        Raises:
            TypeError: `loss` is not a tensor.

        Example:
            >>> for batch in batches:
            ...     optimizer.zero_grad()
            ...     guard.watch(model(batch).square().mean()).backward()
            ...     optimizer.step()
            >>> bool(model.weight.isfinite().all())
            True
        """
        self._require_open()
        if not isinstance(loss, Tensor):
            raise TypeError(f"`watch` takes the loss as a tensor, not {type(loss).__name__}.")
        self._events.watch(loss)
        return loss

    def protect(self, saver: Callable[P, T]) -> Callable[P, T | bool]:
        """Wraps a save function so that it never writes NaN or Inf.

        A saver that is given no tensors is judged by the live state. A save to a local file or
        folder is atomic.

        Args:
            saver: For example `torch.save`, `fabric.save` or `accelerator.save_state`.

        Returns:
            A function with the same arguments. It returns False if it refused, and otherwise what
            `saver` returns, which is None for `torch.save`.

        Example:
            >>> save = guard.protect(torch.save)
            >>> save(model.state_dict(), "weights.pt")
            >>> save({"weight": torch.tensor([torch.nan])}, "weights.pt")
            False
        """
        return protect(saver, self._events.guard, self._events.note_own_save)

    @property
    def _micro_batches_done(self) -> int:
        attempt = self._events.guard.attempt
        return attempt.micro_batches_done if attempt else 0

    def _end_open_step(self, error: BaseException | None) -> bool:
        intact = self._events.end_open_step(error)
        self._must_save = self._events.between.end(error)
        return intact

    def _save_last(self, reason: str, intact: bool) -> None:
        self._events.guard.save_last(reason, intact, force=self._must_save)

    def _begin_pass(self) -> None:
        self._events.begin_pass()

    def _skip_pass(self, data: Iterable[Any], count: int | None) -> None:
        data = _compat.without_progress_bar(data)
        if self._objects.has(data):
            _compat.count_pass(data, is_whole=count is None)  # the rest is in its state
        elif hasattr(data, "dataset"):
            self._events.position.skip_pass(data, count)
        else:
            super()._skip_pass(data, count)

    def _batches(self, data: Iterable[T], start: int) -> Iterator[T]:
        skip_to_start = functools.partial(super()._batches, data, start)
        samples = self._events.samples
        samples.follow(_compat.without_progress_bar(data))
        return samples.draws(self._events.position.begin_pass(data, start, skip_to_start))

    def _follow(self, data: Iterable[T], batches: Iterator[T], start: int) -> Iterator[T]:
        return self._events.between.follow(data, batches, start)
