"""Runs a failed PyTorch step again, and leaves no trace of it."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lastgood.core import pickling
from lastgood.core.incident import Phase
from lastgood.detection.finite import FiniteChecker
from lastgood.diagnosis import raised
from lastgood.diagnosis.experiments import Change, FillNaN, Nudge, WeightPeak, Widen
from lastgood.diagnosis.layout import Substitutes
from lastgood.diagnosis.provenance import Cause, Deadline
from lastgood.diagnosis.raised import ErrorSite
from lastgood.diagnosis.replay import Replay
from lastgood.runtime.patching import Patches
from lastgood.storage.schema import FORMAT, TorchFailedBatch
from lastgood.torch import _compat, backward, dtensor, ragged, rng, tree
from lastgood.torch.batch import TorchBatch
from lastgood.torch.checkpoint import files
from lastgood.torch.checks.exact import ExactCheck
from lastgood.torch.checks.weight_watch import WeightWatch
from lastgood.torch.optimizers import inner_optimizers
from lastgood.torch.replay import changes, finite_values, isolation
from lastgood.torch.replay.finite_values import FiniteValues
from lastgood.torch.replay.locations import OpLocator
from lastgood.torch.replay.tracer import Tracer
from lastgood.torch.results import UNKNOWN
from lastgood.torch.rng import RngState
from lastgood.torch.state import TensorIndex, TrainingState
from lastgood.torch.tree import NamedTensor
from lastgood.torch.undo import saved_state
from lastgood.torch.undo.copies import CopyTarget
from lastgood.torch.undo.saved_state import SavedGroup, SavedState

# Makes the micro-batch at a position from what its loader gave.
Preparation = Callable[[int, Any], Any]


class ReplayScript(NamedTuple):
    """How a front end runs its step again.

    Attributes:
        run: Runs the micro-batch at a position, and returns its result.
        rng_states: For each micro-batch, the random state that it began with.
        loss_in: Finds in that result the losses that went into no backward pass.
        quiet: A block that keeps the framework's own logs and counters out of the replay.
        differentiate: If `run` makes no backward pass, makes one from its result, and returns the
            gradients.
        if_clean: If `run` is only the model's part of the step, what it means that it passes.
        with_callbacks: Gives a script that calls the user's callbacks too, if there are any.
        preparations: Gives the ways to get from the batch's `source` to the batch, simplest first.
        context: For a position, Lightning's `batch_idx`, and an autocast dtype that is set outside
            of the user's function.
        begin: Is given all the micro-batches ahead of each run, if one's loss depends on the rest.
    """

    run: Callable[[int, Any], Any]
    rng_states: Sequence[RngState]
    device: torch.device
    generators: Sequence[torch.Generator] = ()
    loss_in: Callable[[int, Any], Tensor | list[Tensor] | None] = lambda position, result: None
    quiet: Callable[[], AbstractContextManager[object]] = nullcontext
    differentiate: Callable[[Any], list[Tensor]] | None = None
    if_clean: str | None = None
    with_callbacks: Callable[[], "ReplayScript | None"] = lambda: None
    preparations: Callable[[], Sequence[Preparation]] = tuple
    context: Callable[[int], tuple[int | None, torch.dtype | None]] = lambda position: (None, None)
    begin: Callable[[Sequence[Any]], None] = lambda micro_batches: None


class FailedStep(NamedTuple):
    """What a replay must know of the attempt that failed.

    Attributes:
        phase: Where it failed. None if nothing was bad on this rank.
        loss_came_late: The loss was seen to be bad only after the update.
        error: Where it raised, if it did.
        may_bypass: It may change the weights without passing the patch on `optimizer.step`.
    """

    state: TrainingState
    batch: TorchBatch
    phase: Phase | None
    optimizer_calls: int
    loss_came_late: bool
    error: ErrorSite | None
    may_bypass: bool


class _StopReplay(BaseException):
    """Ends a replay as early as can be. What follows an update is mostly logging and counting."""


class FiniteTrial(NamedTuple):
    """A run of the step on finite values, in which it did not raise its error."""

    reaches_update: bool
    result: object


def binds_ranks(index: TensorIndex) -> bool:
    """Whether the forward pass itself needs every rank."""
    modules = (module for root in index.state.modules.values() for module in root.modules())
    return index.is_sharded or any(isinstance(module, nn.SyncBatchNorm) for module in modules)


class TorchReplay(Replay):
    """A failed PyTorch step. One of several ranks replays it `isolated`, or all `collective`ly."""

    def __init__(
        self,
        failed: FailedStep,
        script: ReplayScript,
        checker: FiniteChecker,
        copy_target: CopyTarget,
        collective: bool,
        isolated: bool,
    ) -> None:
        self.collective = collective
        self.trace_only = collective
        self._isolated = isolated
        self._failed = failed
        self._script = script
        self._checker = checker
        self._exact = ExactCheck(checker)
        self._copy_target = copy_target
        self.if_clean = script.if_clean
        self._batch = failed.batch
        self._prepare: Preparation | None = None
        self._failed_micro_batch = 0
        self._full_copy: SavedState | None = None
        # Of the trial that is running, or that ran last.
        self._micro_batch = 0
        self._optimizer_calls = 0
        self._trial_failed = False
        self._checks_gradients = False
        self._stepping = False
        self._weights: WeightWatch
        self._tracer: Tracer | None = None
        self._cause: Cause | None = None

    @property
    def phase(self) -> Phase:
        return self._failed.phase or "update"

    def reproduce(self) -> bool:
        if self.if_clean and self.phase == "update":
            return False
        if not self.fails({}):
            # Callbacks are called again only when the failure needs them.
            script = self._script.with_callbacks()
            if script is None:
                return False
            self._script = script
            if not self.fails({}):
                return False
        self._start_from_source()
        return True

    def fails(self, substitutes: Substitutes) -> bool:
        failed = self._trial(self._batch.copy(substitutes))
        if failed and not substitutes:
            self._note_failed_micro_batch()
        return failed

    def fails_with(self, change: Change, deadline: Deadline) -> bool | None:
        weights_change = None
        if isinstance(change, Widen):
            mode = widened = changes.WidenedOps(deadline, getattr(torch, change.dtype))
            weights = TensorIndex(self._failed.state).optimized
            if self.phase == "update" and any(w.dtype in widened.narrower for w in weights):
                return None  # an update in place stays as narrow as the weights
        elif isinstance(change, Nudge | FillNaN):
            mode = changes.ChangedCall(deadline, self._locator(), change)  # type: ignore[assignment]
        else:
            mode = changes.ChangedOps(deadline)  # type: ignore[assignment]
            weights_change = partial(changes.change_weights, change)
        with torch.compiler.set_stance("force_eager"):
            failed = self._trial(self._batch.copy({}), mode, weights_change)
        return failed if mode.applied or weights_change else None

    def weight_peaks(self) -> list[WeightPeak]:
        return changes.weight_peaks(TensorIndex(self._failed.state))

    def trace(self, deadline: Deadline) -> tuple[Cause, Phase] | None:
        batch = self._batch.copy({})
        tracer = Tracer(self._locator(), deadline, self.collective)
        for name, leaf in batch.leaves().items():
            values = ragged.values(leaf) if ragged.is_ragged(leaf) else leaf
            if isinstance(values, Tensor):
                tracer.label_input(name, values)
            else:
                tracer.expect_input(name, values)
        self._tracer = tracer
        try:
            with torch.compiler.set_stance("force_eager"):
                failed = self._trial(batch, tracer)
        finally:
            self._tracer = None
        self.narrow = tracer.narrow
        if self.collective and self.phase != "forward" and tracer.escaped:
            return tracer.escaped, "backward"
        if failed and self._cause is None and not self.collective:
            raise LookupError("the bad value was made outside of PyTorch's operations")
        return (self._cause, self.phase) if failed and self._cause else None

    def save(self, file: BinaryIO) -> None:
        saved: TorchFailedBatch = {
            "format": FORMAT,
            "batch": self._failed.batch.micro_batches[self._failed_micro_batch],
            "rng": rng.storable(self._script.rng_states[self._failed_micro_batch]),
        }
        index, autocast = self._script.context(self._failed_micro_batch)
        if index is not None:
            saved["batch_idx"] = index
        if autocast is not None:
            saved["autocast"] = [self._script.device.type, str(autocast).removeprefix("torch.")]
        try:
            content, foreign_classes = files.to_bytes(saved)
            if foreign_classes:
                torch.load(io.BytesIO(content), "cpu", weights_only=False)
        except Exception:
            torch.save(saved, file, pickle_module=pickling)
        else:
            file.write(content)

    def run_finite(self, to_the_end: bool) -> FiniteTrial | None:
        """Runs the step with every NaN and Inf replaced. None if it has none, or still raises.

        It stops ahead of the next update, or `to_the_end` leaves the updates out and goes on.
        """
        for fill in finite_values.FILLS:
            mode = FiniteValues(fill)
            batch = self._failed.batch
            arrays = batch.arrays().items()
            bad = {name: torch.from_numpy(a) for name, a in arrays if not np.isfinite(a).all()}
            batch = batch.copy({name: mode.finite(tensor).numpy() for name, tensor in bad.items()})
            trial: FiniteTrial | None
            try:
                with torch.compiler.set_stance("force_eager"):
                    trial = self._run_unchecked(batch, mode, to_the_end)
            except Exception as error:
                # Another error further on comes from the made-up values.
                same = raised.site_of(error) == self._failed.error
                trial = None if same else FiniteTrial(True, UNKNOWN)
            if trial or not mode.replaced:
                return trial if mode.replaced else None
        return None

    def fails_with_its_error(self) -> bool:
        """Whether the step, as it was, raises the same error again."""
        try:
            self._run_unchecked(self._failed.batch.copy({}), nullcontext(), to_the_end=False)
        except Exception as error:
            return raised.site_of(error) == self._failed.error
        return False

    def _start_from_source(self) -> None:
        """From here on the hooks ahead of the step are part of it, if it fails that way too."""
        source = self._failed.batch.source
        for prepare in self._script.preparations() if source else ():
            self._batch = source or self._batch
            self._prepare = prepare
            with suppress(Exception):
                self.from_source = self.fails({})
            if self.from_source:
                return
        self._batch = self._failed.batch
        self._prepare = None

    def _note_failed_micro_batch(self) -> None:
        self._failed_micro_batch = self._micro_batch
        all_add_up = self.phase == "update" and len(self._batch.micro_batches) > 1
        self.failed_micro_batch = None if all_add_up else self._micro_batch

    def _locator(self) -> OpLocator:
        module_paths = {
            id(module): _compat.uncompiled_path(path)
            for name, root in self._failed.state.modules.items()
            for path, module in root.named_modules(prefix=name)
        }
        return OpLocator(module_paths, self._run_micro_batches.__code__)

    def _run_unchecked(
        self, batch: TorchBatch, mode: AbstractContextManager[object], to_the_end: bool
    ) -> FiniteTrial:
        """Runs the step, with the updates that it had come to, and undoes it."""
        script = self._script
        result: object = UNKNOWN
        script.begin(batch.micro_batches)
        with self._undone_afterwards(partial(self._step_unchecked, to_the_end)) as index:
            with suppress(_StopReplay), mode:
                for position, micro_batch in enumerate(batch.micro_batches):
                    result = UNKNOWN
                    rng.restore(script.rng_states[position], script.device, script.generators)
                    result = script.run(position, micro_batch)
            scaled = any(map(_compat.has_unscaled, index.state.scalers))
            reaches_update = self._optimizer_calls > 0 or scaled or self._weights.moved()
        return FiniteTrial(reaches_update, result)

    def _step_unchecked(
        self,
        to_the_end: bool,
        index: TensorIndex,
        undo: ExitStack,
        optimizer: Optimizer,
        step: Callable[..., Any],
        closure: Callable[[], Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        self._optimizer_calls += 1
        if self._optimizer_calls <= self._failed.optimizer_calls:
            self._before_update(undo, optimizer)
            return step(**kwargs) if closure is None else step(closure=closure, **kwargs)
        with torch.enable_grad():
            loss = closure() if closure else None
        if not to_the_end:
            raise _StopReplay
        _compat.mark_stepped(optimizer)
        return loss

    def _trial(
        self,
        batch: TorchBatch,
        mode: AbstractContextManager[object] | None = None,
        change_weights: Callable[[TensorIndex, ExitStack], None] | None = None,
    ) -> bool:
        """Runs the step on `batch`, undoes it, and says whether it failed."""
        self._trial_failed = False
        # A cure must hold for the gradients too, unless a loss scale may overflow them anyway.
        changed = isinstance(mode, changes.ChangedOps) and not self._failed.state.scalers
        self._checks_gradients = self.phase == "backward" or changed
        with self._undone_afterwards(self._on_optimizer_step, change_weights) as index:
            listener = partial(self._on_backward, index)
            backward.listen(listener)
            try:
                with suppress(_StopReplay), mode or nullcontext():
                    self._run_micro_batches(batch, index)
            except Exception as error:
                if raised.site_of(error) != self._failed.error:
                    raise
                self._trial_failed = True
                if self._tracer:
                    self._cause = self._cause_of_error(error, self._tracer, batch)
            finally:
                backward.stop(listener)
        return self._trial_failed

    def _cause_of_error(self, error: Exception, tracer: Tracer, batch: TorchBatch) -> Cause | None:
        """That of the failing statement's operands, else of the last bad result or the batch."""
        operands = tree.leaves(raised.operands(error, depth=3), tree.is_tensor, plain_objects=False)
        inputs = [leaf for leaf in batch.leaves().values() if isinstance(leaf, Tensor)]
        causes = (
            tracer.find_cause([tensor for tensor in tensors if tensor.is_floating_point()])
            for tensors in ([tensor for _, tensor in operands], tracer.last_bad_results, inputs)
        )
        return next((cause for cause in causes if cause), None)

    @contextmanager
    def _undone_afterwards(
        self,
        around_step: Callable[..., Any],
        change_weights: Callable[[TensorIndex, ExitStack], None] | None = None,
    ) -> Iterator[TensorIndex]:
        """A block in which to run the step. `around_step` stands in for each optimizer's `step`."""
        index = TensorIndex(self._failed.state)
        script = self._script
        self._optimizer_calls = 0
        self._weights = WeightWatch(index)
        if self._failed.may_bypass and self._full_copy is None:
            copies = (saved_state.before_update(o, "host") for o in index.state.optimizers)
            self._full_copy = SavedGroup(*copies)
        try:
            with ExitStack() as undo:
                undo.enter_context(warnings.catch_warnings(action="ignore"))
                # A GPU's backward pass would have a thread of its own, which numbers nodes anew.
                undo.enter_context(torch.autograd.set_multithreading_enabled(False))
                undo.enter_context(
                    isolation.state_restored(index, script.device, script.generators)
                )
                if self._full_copy:
                    undo.callback(self._full_copy.restore)
                if change_weights:
                    change_weights(index, undo)
                undo.enter_context(script.quiet())
                if self._isolated:
                    undo.enter_context(isolation.without_collectives(index.state.wrappers))
                patches = undo.enter_context(Patches())
                for optimizer in index.state.optimizers:
                    for own in (optimizer, *inner_optimizers(optimizer)):
                        around = partial(self._outermost, around_step, index, undo, own)
                        patches.wrap(own, _compat.OPTIMIZER_STEP, around)
                yield index
        finally:
            index.refreshed(index.state)  # a sharded model may have been left gathered
            self.changed_state |= self._weights.moved()

    @torch.compiler.disable(recursive=False)
    def _outermost(
        self,
        around_step: Callable[..., Any],
        index: TensorIndex,
        undo: ExitStack,
        optimizer: Optimizer,
        step: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """An inner optimizer's step is part of the step around it, if there is one."""
        if self._stepping:
            return step(*args, **kwargs)
        self._stepping = True
        try:
            return around_step(index, undo, optimizer, step, *args, **kwargs)
        finally:
            self._stepping = False

    def _run_micro_batches(self, batch: TorchBatch, index: TensorIndex) -> None:
        script = self._script
        with self._untraced():
            script.begin(batch.micro_batches)
        for position, micro_batch in enumerate(batch.micro_batches):
            self._micro_batch = position
            if self._prepare:
                micro_batch = self._prepare(position, micro_batch)
            with self._untraced():
                rng.restore(script.rng_states[position], script.device, script.generators)
            self._check_result(position, script.run(position, micro_batch))
        self._check(list(index.all_tensors()))

    def _check_result(self, position: int, result: object) -> None:
        """Of a model by itself, only the pass that failed counts: a loss may mask the other."""
        script = self._script
        if not (self.if_clean and self.phase == "backward"):
            found = script.loss_in(position, result)
            losses = [found] if isinstance(found, Tensor) else found or []
            self._check([("loss", loss) for loss in losses if loss.numel() == 1])
            self._check([("loss", loss) for loss in losses if loss.numel() != 1])
        if script.differentiate and not (self.if_clean and self.phase == "forward"):
            self._check([("gradient", gradient) for gradient in script.differentiate(result)])

    def _on_backward(
        self, index: TensorIndex, losses: list[Tensor], run_backward: Callable[[], None]
    ) -> None:
        self._check([("loss", loss) for loss in losses])
        run_backward()
        if self._checks_gradients:
            self._check(list(index.gradients()))

    @torch.compiler.disable(recursive=False)
    def _on_optimizer_step(
        self,
        index: TensorIndex,
        undo: ExitStack,
        optimizer: Optimizer,
        step: Callable[..., Any],
        closure: Callable[[], Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        failed = self._failed
        self._optimizer_calls += 1
        # An error may have come after the last of the calls.
        is_last_call = self._optimizer_calls >= failed.optimizer_calls + (failed.error is not None)
        stop_here = is_last_call and (self.collective or not failed.loss_came_late)
        failed_before_update = self.phase != "update" and not isinstance(
            optimizer, torch.optim.LBFGS
        )
        if stop_here and (failed_before_update or self.collective):
            if closure:
                with torch.enable_grad():
                    closure()
            if self._checks_gradients:
                self._check(list(index.gradients([optimizer])))
            raise _StopReplay
        self._before_update(undo, optimizer)
        result = step(**kwargs) if closure is None else step(closure=closure, **kwargs)
        if not failed.loss_came_late:
            self._check(list(index.all_tensors()))
        if stop_here:
            raise _StopReplay
        return result

    @torch.compiler.disable
    def _before_update(self, undo: ExitStack, optimizer: Optimizer) -> None:
        with self._untraced():
            undo.callback(saved_state.before_update(optimizer, self._copy_target).restore)
        if self._tracer:
            self._tracer.locator.optimizer = type(optimizer).__name__

    @torch.compiler.disable
    def _check(self, tensors: list[NamedTensor]) -> None:
        """Ends the trial if any of `tensors` is bad, and under a trace finds the cause."""
        with self._untraced():
            suspects = self._exact.check(tensors).suspects
            bad = {tensor.name for tensor in self._checker.find_bad(suspects)}
            if not bad or self._trial_failed:
                return
            self._trial_failed = True
            if self.trace_only:
                self._note_failed_micro_batch()
            if self._tracer:
                sinks = [dtensor.local(tensor) for name, tensor in tensors if name in bad]
                self._cause = self._tracer.find_cause(sinks)
        # The other ranks would wait for ever in their next collective.
        if not self.collective:
            raise _StopReplay

    def _untraced(self) -> AbstractContextManager[object]:
        return self._tracer.paused() if self._tracer else nullcontext()
