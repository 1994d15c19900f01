"""A failed PyTorch step as a diagnosis sees it. Each of its questions is one rerun."""

import io
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core import pickling
from lastgood.core.incident import Phase
from lastgood.core.stats import ROUNDING
from lastgood.diagnosis import raised
from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.experiments import Change, WeightPeak
from lastgood.diagnosis.layout import Substitutes
from lastgood.diagnosis.provenance import HARMLESS, Cause
from lastgood.diagnosis.raised import ErrorSite
from lastgood.diagnosis.replay import Replay
from lastgood.diagnosis.trail import Trail
from lastgood.runtime.capture import Capture
from lastgood.storage.schema import FORMAT, TorchFailedBatch
from lastgood.torch import dtensor, ragged, rng, tree
from lastgood.torch.batch import TorchBatch
from lastgood.torch.capture import entries
from lastgood.torch.checkpoint import files
from lastgood.torch.checks.step_checks import STOPPED
from lastgood.torch.replay import changes
from lastgood.torch.replay.locations import OpLocator
from lastgood.torch.replay.ops import OpMode
from lastgood.torch.replay.tracer import Tracer
from lastgood.torch.state import TensorIndex
from lastgood.torch.tree import NamedTensor
from lastgood.torch.window import Observer, Preparation, StopRerun, TorchWindow


class FailedStep(NamedTuple):
    """What a replay must know of the attempt that failed.

    Attributes:
        phase: Where it failed. None if nothing was bad on this rank.
        loss_came_late: The loss was seen to be bad only after the update.
        error: Where it raised, if it did.
        bad: The names of the tensors that were.
    """

    window: TorchWindow
    phase: Phase | None
    optimizer_calls: int = 0
    loss_came_late: bool = False
    error: ErrorSite | None = None
    bad: frozenset[str] = frozenset()


class UndoneUpdates(Observer):
    """An observer that lets updates be made, and takes them back at the end."""

    def __init__(self, failed: FailedStep) -> None:
        self.failed = failed
        self.optimizer_calls = 0

    def begin(self, index: TensorIndex, undo: ExitStack) -> TorchBatch | None:
        self.index = index
        self._undo = undo
        return None

    @torch.compiler.disable(recursive=False)
    def update(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        self._copy(optimizer)
        return step() if closure is None else step(closure=closure)

    @torch.compiler.disable
    def _copy(self, optimizer: Optimizer) -> None:
        with self.unobserved():
            self._undo.callback(Capture(entries.trained(optimizer, "host")).restore)


class Trial(UndoneUpdates):
    """One rerun of a failed step, which ends as soon as it has failed again.

    Args:
        get_batch: Gives the batch, once the state is rewound.

    Attributes:
        cause: Under a `Tracer`, that of the failure.
        idle_weight: Under a `Tracer`, one that is bad although its gradient is all zeros.
        losses: Those that went into a backward pass.
        moved_by: The optimizer that had moved the weights ahead of the last of those.
    """

    def __init__(
        self, failed: FailedStep, get_batch: Callable[[], TorchBatch], mode: OpMode | None
    ) -> None:
        super().__init__(failed)
        self.mode = mode
        self.has_failed = False
        self.position = 0
        self.cause: Cause | None = None
        self.idle_weight: str | None = None
        self.losses: list[Tensor] = []
        self.moved_by: str | None = None
        self._mover: str | None = None  # the optimizer that has moved them so far
        self._window = failed.window
        self._phase = failed.phase or "update"
        self._is_collective = failed.window.is_collective
        self._tracer = mode if isinstance(mode, Tracer) else None
        self._change = mode if isinstance(mode, changes.ChangedOps) else None
        self._get_batch = get_batch

    def begin(self, index: TensorIndex, undo: ExitStack) -> TorchBatch:
        super().begin(index, undo)
        # A cure must hold for the gradients too, unless a loss scale may overflow them anyway.
        is_cure = self._change is not None and not index.state.scalers
        self._checks_gradients = self._phase == "backward" or is_cure
        if self._change:
            self._change.begin(index, undo)
        self._batch = self._get_batch()
        if self._tracer:
            with self._tracer.keeping_in_step():
                _label_inputs(self._tracer, self._batch)
        return self._batch

    def unobserved(self) -> AbstractContextManager[object]:
        return self._tracer.paused() if self._tracer else nullcontext()

    def before_call(self, position: int) -> None:
        if self._change:
            self._change.before_call(position)

    def on_backward(self, losses: list[Tensor], run_backward: Callable[[], None]) -> None:
        self.moved_by = self._mover
        with self.unobserved():
            self.losses += [dtensor.local(loss).detach() for loss in losses]
        self._check([("loss", loss) for loss in losses])
        run_backward()
        if self._checks_gradients:
            self._check(list(self.index.gradients()))

    @torch.compiler.disable(recursive=False)
    def on_update(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        failed = self.failed
        self.optimizer_calls += 1
        # An error may have come after the last of the calls.
        is_last_call = self.optimizer_calls >= failed.optimizer_calls + (failed.error is not None)
        stop_here = is_last_call and (self._is_collective or not failed.loss_came_late)
        failed_earlier = self._phase != "update" and not isinstance(optimizer, torch.optim.LBFGS)
        if stop_here and (failed_earlier or self._is_collective):
            if closure:
                with torch.enable_grad():
                    closure()
            if self._checks_gradients:
                self._check(list(self.index.gradients([optimizer])))
            raise StopRerun
        if self._tracer:
            self._tracer.locator.optimizer = type(optimizer).__name__
        result = self.update(
            optimizer, step, closure and partial(self._evaluate, optimizer, closure)
        )
        self._mover = type(optimizer).__name__
        if not failed.loss_came_late:
            self.on_last_result()
        if stop_here:
            raise StopRerun
        return result

    def on_stopped_nan(self, tensor: Tensor) -> None:
        self._check([(STOPPED, tensor)])

    def on_result(self, position: int, result: object) -> None:
        """Of a model by itself, only the pass that failed counts: a loss may mask the other."""
        window = self._window
        find_loss = window.calls[position].find_loss
        if find_loss and not (window.if_clean and self._phase == "backward"):
            found = find_loss(result)
            losses = [found] if isinstance(found, Tensor) else found or []
            self._check([("loss", loss) for loss in losses if loss.numel() == 1])
            self._check([("loss", loss) for loss in losses if loss.numel() != 1])
        if not (window.makes_backward_pass or (window.if_clean and self._phase == "forward")):
            self._check([("gradient", gradient) for gradient in window.differentiate(result)])

    @torch.compiler.disable
    def on_last_result(self) -> None:
        """An infinity in a buffer that was not found bad may be a mask which the step makes."""
        untrained = dict(self.index.untrained()).keys() - self.failed.bad
        self._check(list(self.index.all_tensors()), may_be_infinite=untrained)

    def end(self, error: Exception | None) -> None:
        if not self.has_failed:
            self.position = self._window.position
        if error is None:
            return
        if raised.site_of(error) != self.failed.error:
            raise error
        self.has_failed = True
        if self._tracer:
            self.cause = _cause_of_error(error, self._tracer, self._batch)

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """An optimizer that calls its closure again has moved the weights."""
        self.moved_by = self._mover
        loss = closure()
        self._mover = type(optimizer).__name__
        return loss

    @torch.compiler.disable
    def _check(self, tensors: list[NamedTensor], may_be_infinite: Container[str] = ()) -> None:
        """Ends the trial if any of `tensors` is bad, and under a trace finds the cause."""
        inventory = self._window.inventory
        with self.unobserved():
            found = inventory.checker.find_bad(inventory.check.exact.check(tensors).suspects)
            bad = {t.name for t in found if t.nan_count or t.name not in may_be_infinite}
            if not bad or self.has_failed:
                return
            self.has_failed = True
            self.position = self._window.position
            if self._tracer:
                with self._tracer.keeping_in_step():
                    sinks = [dtensor.local(tensor) for name, tensor in tensors if name in bad]
                    self.cause = self._tracer.find_cause(sinks)
                    spoilt = (named for named in self.index.trained_weights() if named[0] in bad)
                    self.idle_weight = next((name for name, own in spoilt if _is_idle(own)), None)
        # The other ranks would wait for ever in their next collective.
        if not self._is_collective:
            raise StopRerun


def _is_idle(weight: Tensor) -> bool:
    return changes.is_real(weight.grad) and weight.grad is not None and not weight.grad.any()


def _label_inputs(tracer: Tracer, batch: TorchBatch) -> None:
    for name, leaf in batch.leaves().items():
        values = ragged.values(leaf) if ragged.is_ragged(leaf) else leaf
        if isinstance(values, Tensor):
            tracer.label_input(name, values)
        else:
            tracer.expect_input(name, values)


def _cause_of_error(error: Exception, tracer: Tracer, batch: TorchBatch) -> Cause | None:
    """That of the failing statement's operands, else of the last bad result or the batch."""
    operands = tree.leaves(raised.operands(error, depth=3), tree.is_tensor, plain_objects=False)
    inputs = [leaf for leaf in batch.leaves().values() if isinstance(leaf, Tensor)]
    causes = (
        tracer.find_cause([tensor for tensor in tensors if tensor.is_floating_point()])
        for tensors in ([tensor for _, tensor in operands], tracer.last_bad_results, inputs)
    )
    return next((cause for cause in causes if cause), None)


class TorchReplay(Replay):
    """The `Replay` of every PyTorch front end."""

    def __init__(self, failed: FailedStep) -> None:
        self._failed = failed
        self._window = failed.window
        self._batch = failed.window.batch
        self._prepare: Preparation | None = None
        self._failed_position = 0
        self.collective = self.trace_only = failed.window.is_collective
        self.if_clean = failed.window.if_clean

    @property
    def changed_state(self) -> bool:  # type: ignore[override]
        return self._window.has_moved_weights

    @property
    def phase(self) -> Phase:
        return self._failed.phase or "update"

    def reproduce(self) -> bool:
        if self.if_clean and self.phase == "update":
            return False
        # Callbacks are called again only when the failure needs them.
        if self.fails({}) or (self._window.include_callbacks() and self.fails({})):
            self._start_from_source()
            return True
        self.inexact = self.inexact or self._find_hidden_state()
        return False

    def fails(self, substitutes: Substitutes) -> bool:
        trial = self._try(substitutes)
        if trial.has_failed and not substitutes:
            self._note_failed_position(trial)
        elif not substitutes and (moved := self._window.not_rewound):
            self.inexact = f"the replay did not begin with `{moved[0]}` as the step had found it"
        return trial.has_failed

    def passes_with(self, change: Change, budget: Budget) -> bool | None:
        if not changes.can_make(change, self._window.inventory.index(), self.phase == "update"):
            return None
        mode = changes.ChangedOps(change, budget, self._window)
        trial = self._try({}, mode)
        return not trial.has_failed if mode.applied else None

    def weight_peaks(self) -> list[WeightPeak]:
        return changes.weight_peaks(self._window.inventory.index())

    def trace(self, budget: Budget, unwritten: float = HARMLESS) -> Trail | None:
        tracer = Tracer(OpLocator(self._window), budget, self.collective, unwritten)
        trial = self._try({}, tracer)
        self.narrow = tracer.narrow
        self.elements = tracer.elements
        self.moved_by = trial.moved_by
        self.idle_weight = trial.idle_weight
        if trial.has_failed and self.trace_only:
            self._note_failed_position(trial)
        if self.collective and self.phase != "forward" and tracer.escaped:
            return Trail(tracer.escaped, "backward")
        if trial.has_failed and trial.cause is None and not self.collective:
            raise LookupError("the bad value was made outside of PyTorch's operations")
        return Trail(trial.cause, self.phase) if trial.cause else None

    def save(self, file: BinaryIO) -> None:
        window = self._window
        call = window.calls[self._failed_position]
        saved: TorchFailedBatch = {
            "format": FORMAT,
            "batch": call.batch,
            "rng": rng.storable(window.rng_states[self._failed_position]),
        }
        if call.batch_idx is not None:
            saved["batch_idx"] = call.batch_idx
        if call.autocast is not None:
            saved["autocast"] = [window.device.type, str(call.autocast).removeprefix("torch.")]
        try:
            content, foreign_classes = files.to_bytes(saved)
            if foreign_classes:
                torch.load(io.BytesIO(content), "cpu", weights_only=False)
        except Exception:
            torch.save(saved, file, pickle_module=pickling)
        else:
            file.write(content)

    def _try(self, substitutes: Substitutes, mode: OpMode | None = None) -> Trial:
        trial = Trial(self._failed, partial(self._batch.copy, substitutes), mode)
        trial.prepare = self._prepare
        self._window.rerun(trial)
        return trial

    def _find_hidden_state(self) -> str | None:
        """For a failure that has not come again. Two reruns from one state should agree."""
        first, second = (
            [loss.double().mean().item() for loss in self._try({}).losses] for _ in "12"
        )
        if len(first) == len(second) and np.allclose(first, second, rtol=ROUNDING):
            return None
        return (
            "two replays gave different losses, so the step has state that they could not restore"
        )

    def _start_from_source(self) -> None:
        """From here on the hooks ahead of the step are part of it, if it fails that way too."""
        batch = self._batch
        for prepare in self._window.preparations() if batch.source else ():
            self._batch = batch.source or batch
            self._prepare = prepare
            with suppress(Exception):
                self.from_source = self.fails({})
            if self.from_source:
                return
        self._batch = batch
        self._prepare = None

    def _note_failed_position(self, trial: Trial) -> None:
        self._failed_position = trial.position
        all_add_up = self.phase == "update" and len(self._window.calls) > 1
        self.failed_micro_batch = None if all_add_up else trial.position
