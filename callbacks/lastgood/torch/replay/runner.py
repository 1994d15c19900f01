"""Runs a failed PyTorch step again, and leaves no trace of it."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lastgood.core.incident import Phase
from lastgood.diagnosis.diagnoser import Diagnosis, NoReplay
from lastgood.diagnosis.provenance import Cause, Deadline
from lastgood.diagnosis.rows import Arrays
from lastgood.runtime.controller import Controller
from lastgood.runtime.patching import Patches
from lastgood.torch import _compat, backward, dtensor, rng
from lastgood.torch.batch import TorchBatch, prefix
from lastgood.torch.checkpoint import files
from lastgood.torch.checks.exact import ExactCheck, NamedTensor
from lastgood.torch.replay import isolation
from lastgood.torch.replay.locations import OpLocator
from lastgood.torch.replay.tracer import Tracer
from lastgood.torch.state import TensorIndex
from lastgood.torch.step.attempt import Attempt
from lastgood.torch.undo import saved_state
from lastgood.torch.undo.copies import CopyTarget

FORMAT = 1


class ReplayScript(NamedTuple):
    """How a framework runs its step again.

    Attributes:
        run: Runs the micro-batch at a position, and returns its loss if it has one.
        streams: For each micro-batch, the random state that it began with.
        quiet: Keeps the framework's own logs and counters out of it.
    """

    run: Callable[[int, Any], Tensor | None]
    streams: Sequence[dict[str, Any]]
    device: torch.device
    generators: Sequence[torch.Generator] = ()
    quiet: Callable[[], AbstractContextManager[Any]] = nullcontext


class _Stop(BaseException):
    """Ends a replay as early as can be. What follows an update is mostly logging and counting."""


def replay_of(
    attempt: Attempt, window: TorchBatch, script: ReplayScript | str, run: Controller
) -> "TorchReplay | NoReplay":
    """`script` is the way to run the step again, or the reason why there is none."""
    several, inventory = run.team.size > 1, attempt.inventory
    modules = (m for root in inventory.parts.modules.values() for m in root.modules())
    together = several and (
        inventory.sharded or any(isinstance(m, nn.SyncBatchNorm) for m in modules)
    )
    phase = attempt.findings.phase if attempt.findings.bad else None
    if isinstance(script, str):
        return NoReplay(script, phase)
    if several and not together and phase in (None, "update"):
        return NoReplay("an update cannot be replayed without the other ranks' gradients", phase)
    return TorchReplay(attempt, window, script, run, together)


class TorchReplay:
    """One of `several` processes replays alone, unless the model binds them `together`."""

    def __init__(
        self,
        attempt: Attempt,
        window: TorchBatch,
        script: ReplayScript,
        run: Controller,
        together: bool,
    ) -> None:
        self.shared = self.once = together
        self._where: CopyTarget = "host" if run.settings.low_memory else "device"
        self._alone = run.team.size > 1 and not together
        self.phase = attempt.findings.phase
        self._attempt = attempt
        self._window = window
        self._script = script
        self._rules = run.rules
        self._scan = ExactCheck(run.rules)
        self._unit = self._failed_unit = self._steps = 0
        self._tracer: Tracer | None = None
        self._failed = False
        self._cause: Cause | None = None

    def fails(self, substitutes: Arrays) -> bool:
        failed = self._trial(self._window.copied(substitutes))
        if not substitutes:
            self._failed_unit = self._unit
        return failed

    def own_rows(self, arrays: Arrays) -> Arrays:
        if self.phase == "update" and len(self._window.units) > 1:
            return {}
        own = prefix(self._failed_unit)
        return {name: values for name, values in arrays.items() if name.partition(".")[0] == own}

    def trace(self, deadline: Deadline) -> tuple[Cause, Phase] | None:
        modules = self._attempt.inventory.parts.modules.items()
        paths = {
            id(module): ".".join(part for part in path.split(".") if part != "_orig_mod")
            for name, root in modules
            for path, module in root.named_modules(prefix=name)
        }
        window = self._window.copied({})
        self._tracer = Tracer(OpLocator(paths, self._units.__code__), deadline, self.shared)
        try:
            for name, leaf in window.leaves().items():
                if isinstance(leaf, Tensor):
                    self._tracer.label_input(name, leaf)
                else:
                    self._tracer.expect_input(name, leaf)
            with torch.compiler.set_stance("force_eager"):
                failed = self._trial(window)
            if self.shared and self.phase != "forward" and self._tracer.escaped:
                return self._tracer.escaped, "backward"
        finally:
            self._tracer = None
        if failed and self._cause is None and not self.shared:
            raise LookupError("the bad value was made outside of PyTorch's operations")
        return (self._cause, self.phase) if failed and self._cause else None

    def narrow(self, deadline: Deadline) -> Cause | None:
        return None

    def localized(self, finding: Diagnosis) -> Diagnosis:
        return finding

    def save(self, file: BinaryIO) -> None:
        saved = {
            "format": FORMAT,
            "batch": self._window.units[self._failed_unit],
            "rng": rng.storable(self._script.streams[self._failed_unit]),
        }
        file.write(files.packed(saved)[0])

    def _trial(self, window: TorchBatch) -> bool:
        inventory, script = TensorIndex(self._attempt.inventory.parts), self._script
        self._steps, self._failed = 0, False
        with ExitStack() as undo:
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            # A GPU's backward pass would have a thread of its own, which numbers graph nodes anew.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            undo.enter_context(_untouched(inventory, script))
            undo.enter_context(script.quiet())
            if self._alone:
                undo.enter_context(isolation.alone(inventory.parts.wrappers))
            patches = Patches()
            undo.callback(patches.remove)
            for optimizer in inventory.parts.optimizers:
                patches.wrap(optimizer, "step", partial(self._step, inventory, undo, optimizer))
            listener = partial(self._backward, inventory)
            backward.listen(listener)
            undo.callback(backward.stop, listener)
            try:
                with self._tracer or nullcontext():
                    self._units(window, inventory)
            except _Stop:
                pass
        return self._failed

    def _units(self, window: TorchBatch, inventory: TensorIndex) -> None:
        script = self._script
        for self._unit, unit in enumerate(window.units):
            with self._aside():
                rng.apply(script.streams[self._unit], script.device, script.generators)
            loss = script.run(self._unit, unit)
            self._check([] if loss is None else [("loss", loss)])
        self._check(list(inventory.state()))

    def _backward(
        self, inventory: TensorIndex, losses: list[Tensor], run: Callable[[], None]
    ) -> None:
        self._check([("loss", loss) for loss in losses])
        run()
        if self.phase == "backward":
            self._check(list(inventory.gradients(inventory.parts.optimizers)))

    @torch.compiler.disable(recursive=False)
    def _step(
        self,
        inventory: TensorIndex,
        undo: ExitStack,
        optimizer: Optimizer,
        step: Callable[..., Any],
        closure: Any = None,
        **kwargs: Any,
    ) -> Any:
        self._steps += 1
        attempt = self._attempt
        last = self._steps >= len(attempt.offered) and not attempt.loss_came_late
        last = last or (self.shared and self._steps >= len(attempt.offered))
        early = self.phase != "update" and not isinstance(optimizer, torch.optim.LBFGS)
        if last and (early or self.shared):
            if closure:
                with torch.enable_grad():
                    closure()
            if self.phase == "backward":
                self._check(list(inventory.gradients([optimizer])))
            raise _Stop
        self._before_update(undo, optimizer)
        result = step(**kwargs) if closure is None else step(closure=closure, **kwargs)
        if not attempt.loss_came_late:
            self._check(list(inventory.state()))
        if last:
            raise _Stop
        return result

    @torch.compiler.disable
    def _before_update(self, undo: ExitStack, optimizer: Optimizer) -> None:
        with self._aside():
            undo.callback(saved_state.before_update(optimizer, self._where).restore)
        if self._tracer:
            self._tracer.places.optimizer = type(optimizer).__name__

    @torch.compiler.disable
    def _check(self, tensors: list[NamedTensor]) -> None:
        with self._aside():
            bad = {tensor.name for tensor in self._rules.judge(self._scan(tensors).suspects)}
            if not bad or self._failed:
                return
            self._failed, self._failed_unit = True, self._unit if self.once else self._failed_unit
            if self._tracer:
                sinks = [dtensor.local(tensor) for name, tensor in tensors if name in bad]
                self._cause = self._tracer.behind(sinks)
        # The other ranks would wait for ever in their next collective.
        if not self.shared:
            raise _Stop

    def _aside(self) -> AbstractContextManager[Any]:
        return self._tracer.paused() if self._tracer else nullcontext()


@contextmanager
def _untouched(inventory: TensorIndex, script: ReplayScript) -> Iterator[None]:
    """Puts back all that a step may change outside of its optimizers."""
    parts, streams = inventory.parts, rng.capture(script.device, script.generators)
    state = saved_state.SavedGroup(
        *(_Attributes(module) for root in parts.modules.values() for module in root.modules()),
        saved_state.before_forward(inventory),
        *(saved_state.SavedStateDict(scheduler, "device") for scheduler in parts.schedulers),
        saved_state.SavedGroupOptions(parts.optimizers, "device"),
    )
    weights = [(weight, weight.grad, weight.requires_grad) for _, weight in inventory.weights()]
    for weight, _, _ in weights:
        weight.grad = None
    try:
        yield
    finally:
        state.restore()
        for weight, gradient, trained in weights:
            weight.requires_grad_(trained).grad = gradient
        for scaler in parts.scalers:
            _compat.forget_unscaling(scaler)
        rng.apply(streams, script.device, script.generators)


class _Attributes:
    """A module's Python attributes, such as a counter or a list of each step's outputs."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes = vars(module)
        self._bound = dict(vars(module))
        containers = (v for v in self._bound.values() if type(v) in (list, dict, set))
        self._contents = [(container, copy.copy(container)) for container in containers]

    def restore(self) -> None:
        for container, content in [(self._attributes, self._bound), *self._contents]:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
