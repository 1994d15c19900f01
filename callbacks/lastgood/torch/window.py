"""`TorchWindow`: the calls of one PyTorch step, and the one loop that runs them again."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.batch import Draw
from lastgood.core.errors import CannotRerun
from lastgood.runtime.capture import Capture, Entry
from lastgood.runtime.deaths import Care
from lastgood.runtime.patching import Patches
from lastgood.runtime.walk import Roots
from lastgood.runtime.window import Window
from lastgood.torch import _compat, backward, rng
from lastgood.torch.batch import TorchBatch
from lastgood.torch.capture.entries import Gradients, OwnStateDict
from lastgood.torch.checks import step_checks
from lastgood.torch.checks.fused import Launched
from lastgood.torch.inventory import TorchInventory
from lastgood.torch.optimizers import with_inner
from lastgood.torch.replay import isolation
from lastgood.torch.replay.finite_ops import StopNaN
from lastgood.torch.rng import RngState
from lastgood.torch.state import TensorIndex
from lastgood.torch.walk import TorchWalk

# Makes the micro-batch at a position from what its loader gave.
Preparation = Callable[[int, Any], Any]


_rerunning: set[int] = set()  # threads


def is_rerunning() -> bool:
    """For the guard's own hooks, which record nothing of a rerun."""
    return threading.get_ident() in _rerunning


class RecordedCall(NamedTuple):
    """One call to the user's code, on one micro-batch.

    Attributes:
        run: Makes it again, on any batch.
        kind: Tells one step function from another.
        roots: Gives what it can reach, besides the guarded state.
        find_loss: Finds in its result the losses that go into no backward pass.
        batch_idx, autocast: Lightning's index, and a dtype that is set outside of the user's
            function. They are saved with a failing batch.
    """

    run: Callable[[Any], Any]
    batch: Any
    kind: Hashable
    roots: Callable[[], Roots]
    draw: Draw | None = None
    find_loss: Callable[[Any], Tensor | list[Tensor] | None] | None = None
    batch_idx: int | None = None
    autocast: torch.dtype | None = None


class StopRerun(BaseException):
    """Ends a rerun as early as can be. What follows an update is mostly logging and counting."""


class Observer:
    """Watches or changes one rerun. This one lets it run as far as its first update.

    Attributes:
        mode: A dispatch mode for the calls. Nothing is compiled under one.
        prepare: Makes each micro-batch anew from what its loader gave.
    """

    mode: AbstractContextManager[object] | None = None
    prepare: Preparation | None = None

    def begin(self, index: TensorIndex, undo: ExitStack) -> TorchBatch | None:
        """Is called with the state rewound. It may give a copy of another batch."""
        return None

    def unobserved(self) -> AbstractContextManager[object]:
        """A block for the guard's own operations."""
        return nullcontext()

    def before_call(self, position: int) -> None:
        """Is called once the random state is set for it."""

    def on_backward(self, losses: list[Tensor], run_backward: Callable[[], None]) -> None:
        run_backward()

    def on_update(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        """Stands in for each optimizer's `step`."""
        if closure:
            with torch.enable_grad():
                closure()
        raise StopRerun

    def on_stopped_nan(self, tensor: Tensor) -> None:
        """In a step that was run with care, is given what would have gone on to a kernel."""

    def on_result(self, position: int, result: Any) -> None:
        pass

    def on_last_result(self) -> None:
        pass

    def end(self, error: Exception | None) -> None:
        """Is called however the calls have ended, with the state as they have left it."""
        if error:
            raise error


class TorchWindow(Window):
    """The calls since the last verdict. A front end derives its own, if its loop needs more.

    Attributes:
        before: The carried entries, as they were ahead of the first call.
        weight_norms: From then too, if the step is begun only after its forward pass.
        obstacle: Why the calls cannot be made again, if so.
        if_clean: If they are only the model's part of the step, what it means that they pass.
        care: That with which the calls were made, and are made again.
        is_making_again: A call that is recorded already is being made again, for good.
        position: That of the call which a rerun has come to.
        may_bypass: The step may change the weights without passing the patch on `optimizer.step`.
        has_moved_weights: A rerun has changed trained weights of which it had no copy.
    """

    if_clean: str | None = None
    makes_backward_pass = True

    def __init__(self, inventory: TorchInventory, device: torch.device) -> None:
        super().__init__(inventory)
        self.inventory = inventory
        self.device = device
        self.calls: list[RecordedCall] = []
        self.rng_states: list[RngState] = []
        self.before = Capture()
        self.weight_norms: Launched | None = None
        self.obstacle: str | None = None
        self.is_making_again = False
        self.care: Care | None = None
        self.position = 0
        self.has_moved_weights = False
        self.may_bypass = False
        self._is_updating = False

    @property
    def batch(self) -> TorchBatch:
        return TorchBatch([call.batch for call in self.calls], [call.draw for call in self.calls])

    @property
    def is_collective(self) -> bool:
        """Whether all ranks must make a rerun together. Otherwise each makes its own."""
        return self.inventory.several_ranks and isolation.binds_ranks(self.inventory.index())

    def record(self, call: RecordedCall) -> None:
        """Call just ahead of the user's code."""
        self.calls.append(call)
        self.rng_states.append(rng.capture(self.device))
        self.before_call(call.kind, call.roots)

    def rerun(self, observer: Observer) -> None:
        """Makes the calls again, from the state before them, and leaves all as it was.

        No step may be open meanwhile.

        Raises:
            CannotRerun: That cannot be done without a trace.
        """
        if self.obstacle:
            raise CannotRerun(self.obstacle)
        inventory = self.inventory
        index = inventory.index()
        if self.is_collective:
            inventory.comm.on_all_ranks(self._require_no_fence)
        self.find_reach(self.batch.other_objects())
        norms = inventory.read_weight_norms(index)
        try:
            with ExitStack() as undo:
                self._isolate(index, undo, observer)
                care = self.care and StopNaN(self.care, observer.on_stopped_nan)
                if observer.mode or care:
                    undo.enter_context(torch.compiler.set_stance("force_eager"))
                batch = observer.begin(index, undo) or self.batch.copy({})
                error = None
                try:
                    with suppress(StopRerun), observer.mode or nullcontext(), care or nullcontext():
                        copy_context().run(self.run_calls, observer, batch.micro_batches)
                except Exception as raised:
                    error = raised
                try:
                    observer.end(error)
                finally:
                    error = None  # or its frames would keep the rerun's activations alive
        finally:
            moved = step_checks.moved(norms, inventory.read_weight_norms(index))
            self.has_moved_weights |= bool(moved)
        if moved:
            raise self.refuse_more(f"running the step again has changed `{min(moved)}`")

    def run_calls(self, observer: Observer, micro_batches: Sequence[Any]) -> None:
        """With fewer micro-batches than calls, they are used in turn."""
        batches = [micro_batches[i % len(micro_batches)] for i in range(len(self.calls))]
        with observer.unobserved():
            self.before_calls(batches)
        for position, (call, batch) in enumerate(zip(self.calls, batches, strict=True)):
            self.position = position
            with observer.unobserved():
                self.go_to_call(position)
            if observer.prepare:
                batch = observer.prepare(position, batch)
            with observer.unobserved():
                rng.restore(self.rng_states[position], self.device)
            observer.before_call(position)
            observer.on_result(position, call.run(batch))
        observer.on_last_result()

    def make_again(self, last: Callable[[], Any]) -> Any:
        """Makes the calls again for good, once the carried entries are back. `last` makes that."""
        self.starts[0].restore()
        for position, call in enumerate(self.calls):
            self.go_to_call(position)
            rng.restore(self.rng_states[position], self.device)
            if position < len(self.calls) - 1:
                self.is_making_again = True
                call.run(call.batch)
                self.is_making_again = False
        self.before_last_call_again()
        return last()

    # What a front end may add.

    def before_last_call_again(self) -> None:
        """Puts back what the loop has counted within that call."""

    def quiet(self) -> AbstractContextManager[object]:
        """A block that keeps the framework's own logs and counters out of a rerun."""
        return nullcontext()

    def before_calls(self, micro_batches: Sequence[Any]) -> None:
        """Is given all of a rerun's micro-batches, in case one's loss depends on the rest."""

    def differentiate(self, result: Any) -> list[Tensor]:
        """Unless it `makes_backward_pass`, makes one from a result. Returns the gradients."""
        raise NotImplementedError

    def include_callbacks(self) -> bool:
        """Has reruns call the user's callbacks too, and says whether there are any."""
        return False

    def preparations(self) -> Sequence[Preparation]:
        """The ways to get from the batch's `source` to the batch, simplest first."""
        return ()

    def _require_no_fence(self) -> None:
        """A rank that stopped at one would leave the others waiting in a collective."""
        if fenced := self.find_reach(self.batch.other_objects()).at_fence:
            raise CannotRerun(
                f"the ranks can only rerun the step together, and `{fenced[0].name or 'a global'}` "
                "holds an iterator, a queue or an object of another thread's"
            )

    def _isolate(self, index: TensorIndex, undo: ExitStack, observer: Observer) -> None:
        inventory = self.inventory
        state = index.state
        _rerunning.add(threading.get_ident())
        undo.callback(_rerunning.discard, threading.get_ident())
        inventory.held_state = state
        undo.callback(setattr, inventory, "held_state", None)
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        # A GPU's backward pass would have a thread of its own, which numbers nodes anew.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.callback(rng.restore, rng.capture(self.device), self.device)
        also: list[Entry] = [*inventory.carried(index, "host"), *self.before.entries]
        also += inventory.trained("host") if self.may_bypass else ()
        extra = state.extra.items()
        last = [OwnStateDict(name, value) for name, value in extra if hasattr(value, "state_dict")]
        walk = undo.enter_context(self.rewound(self.before, also, last))
        undo.callback(inventory.index)  # a sharded model may have been left gathered
        assert isinstance(walk, TorchWalk)
        leaves = [*(weight for _, weight in index.weights()), *walk.leaves]
        undo.callback(Capture([Gradients("", leaves)]).restore)
        for leaf in leaves:
            leaf.grad = None
        for scaler in state.scalers:
            _compat.forget_unscaling(scaler)
        undo.enter_context(self.quiet())
        if inventory.several_ranks and not self.is_collective:
            undo.enter_context(isolation.without_collectives(state.wrappers))
        patches = undo.enter_context(Patches())
        for own in with_inner(state.optimizers):
            patches.wrap(own, _compat.OPTIMIZER_STEP, partial(self._on_update, observer, own))
        backward.listen(observer.on_backward)
        undo.callback(backward.stop, observer.on_backward)

    @torch.compiler.disable(recursive=False)
    def _on_update(
        self,
        observer: Observer,
        optimizer: Optimizer,
        step: Callable[..., Any],
        closure: Callable[[], Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """An inner optimizer's step is part of the step around it, if there is one."""
        if self._is_updating:
            return step(**kwargs) if closure is None else step(closure=closure, **kwargs)
        self._is_updating = True
        try:
            return observer.on_update(optimizer, partial(step, **kwargs), closure)
        finally:
            self._is_updating = False
