"""Runs a failed PyTorch step again, and leaves no trace of it."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lastgood.core.incident import Phase
from lastgood.detection.finite import FiniteChecker
from lastgood.diagnosis.diagnoser import NoReplay, Replay
from lastgood.diagnosis.provenance import Cause, Deadline
from lastgood.diagnosis.rows import Arrays
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.patching import Patches
from lastgood.storage.schema import FORMAT, TorchFailedBatch
from lastgood.torch import _compat, backward, dtensor, rng
from lastgood.torch.batch import TorchBatch, prefix
from lastgood.torch.checkpoint import files
from lastgood.torch.checks.exact import ExactCheck
from lastgood.torch.replay import isolation
from lastgood.torch.replay.locations import OpLocator
from lastgood.torch.replay.tracer import Tracer
from lastgood.torch.rng import RngState
from lastgood.torch.state import TensorIndex, TrainingState
from lastgood.torch.tree import NamedTensor
from lastgood.torch.undo import saved_state
from lastgood.torch.undo.copies import CopyTarget


class ReplayScript(NamedTuple):
    """How a front end runs its step again.

    Attributes:
        run: Runs the micro-batch at a position, and returns its loss if it has one.
        rng_states: For each micro-batch, the random state that it began with.
        quiet: A block that keeps the framework's own logs and counters out of the replay.
    """

    run: Callable[[int, Any], Tensor | None]
    rng_states: Sequence[RngState]
    device: torch.device
    generators: Sequence[torch.Generator] = ()
    quiet: Callable[[], AbstractContextManager[object]] = nullcontext


class FailedStep(NamedTuple):
    """What a replay must know of the attempt that failed.

    Attributes:
        phase: Where it failed. None if nothing was bad on this rank.
        loss_came_late: The loss was seen to be bad only after the update.
    """

    state: TrainingState
    batch: TorchBatch
    phase: Phase | None
    optimizer_calls: int
    loss_came_late: bool


class _StopReplay(BaseException):
    """Ends a replay as early as can be. What follows an update is mostly logging and counting."""


def make_replay(
    failed: FailedStep,
    script: ReplayScript | str,
    checker: FiniteChecker,
    comm: Communicator,
    low_memory: bool,
) -> Replay | NoReplay:
    """`script` is the way to run the step again, or the reason why there is none."""
    if isinstance(script, str):
        return NoReplay(script, failed.phase)
    collective = comm.world_size > 1 and _binds_ranks(failed.state)
    isolated = comm.world_size > 1 and not collective
    if isolated and failed.phase in (None, "update"):
        why = "an update cannot be replayed without the other ranks' gradients"
        return NoReplay(why, failed.phase)
    copy_target: CopyTarget = "host" if low_memory else "device"
    return TorchReplay(failed, script, checker, copy_target, collective, isolated)


def _binds_ranks(state: TrainingState) -> bool:
    """Whether the forward pass itself needs every rank."""
    modules = (module for root in state.modules.values() for module in root.modules())
    return TensorIndex(state).is_sharded or any(isinstance(m, nn.SyncBatchNorm) for m in modules)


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
        self._failed_micro_batch = 0
        # Of the trial that is running, or that ran last.
        self._micro_batch = 0
        self._optimizer_calls = 0
        self._trial_failed = False
        self._tracer: Tracer | None = None
        self._cause: Cause | None = None

    @property
    def phase(self) -> Phase:
        return self._failed.phase or "update"

    def fails(self, substitutes: Arrays) -> bool:
        failed = self._trial(self._failed.batch.copy(substitutes))
        if not substitutes:
            self._failed_micro_batch = self._micro_batch
        return failed

    def failed_micro_batch(self, arrays: Arrays) -> Arrays:
        if self.phase == "update" and len(self._failed.batch.micro_batches) > 1:
            return {}
        own = prefix(self._failed_micro_batch)
        return {name: values for name, values in arrays.items() if name.partition(".")[0] == own}

    def trace(self, deadline: Deadline) -> tuple[Cause, Phase] | None:
        module_paths = {
            id(module): _compat.uncompiled_path(path)
            for name, root in self._failed.state.modules.items()
            for path, module in root.named_modules(prefix=name)
        }
        batch = self._failed.batch.copy({})
        locator = OpLocator(module_paths, self._run_micro_batches.__code__)
        tracer = Tracer(locator, deadline, self.collective)
        for name, leaf in batch.leaves().items():
            if isinstance(leaf, Tensor):
                tracer.label_input(name, leaf)
            else:
                tracer.expect_input(name, leaf)
        self._tracer = tracer
        try:
            with torch.compiler.set_stance("force_eager"):
                failed = self._trial(batch)
        finally:
            self._tracer = None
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
        content, _ = files.to_bytes(saved)
        file.write(content)

    def _trial(self, batch: TorchBatch) -> bool:
        """Runs the step on `batch`, undoes it, and says whether it failed."""
        index = TensorIndex(self._failed.state)
        script = self._script
        self._optimizer_calls = 0
        self._trial_failed = False
        with ExitStack() as undo:
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            # A GPU's backward pass would have a thread of its own, which numbers graph nodes anew.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            undo.enter_context(isolation.state_restored(index, script.device, script.generators))
            undo.enter_context(script.quiet())
            if self._isolated:
                undo.enter_context(isolation.without_collectives(index.state.wrappers))
            patches = undo.enter_context(Patches())
            for optimizer in index.state.optimizers:
                around = partial(self._on_optimizer_step, index, undo, optimizer)
                patches.wrap(optimizer, _compat.OPTIMIZER_STEP, around)
            listener = partial(self._on_backward, index)
            backward.listen(listener)
            undo.callback(backward.stop, listener)
            with suppress(_StopReplay), self._tracer or nullcontext():
                self._run_micro_batches(batch, index)
        return self._trial_failed

    def _run_micro_batches(self, batch: TorchBatch, index: TensorIndex) -> None:
        script = self._script
        for position, micro_batch in enumerate(batch.micro_batches):
            self._micro_batch = position
            with self._untraced():
                rng.restore(script.rng_states[position], script.device, script.generators)
            loss = script.run(position, micro_batch)
            self._check([] if loss is None else [("loss", loss)])
        self._check(list(index.all_tensors()))

    def _on_backward(
        self, index: TensorIndex, losses: list[Tensor], run_backward: Callable[[], None]
    ) -> None:
        self._check([("loss", loss) for loss in losses])
        run_backward()
        if self.phase == "backward":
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
        is_last_call = self._optimizer_calls >= failed.optimizer_calls
        stop_here = is_last_call and (self.collective or not failed.loss_came_late)
        failed_before_update = self.phase != "update" and not isinstance(
            optimizer, torch.optim.LBFGS
        )
        if stop_here and (failed_before_update or self.collective):
            if closure:
                with torch.enable_grad():
                    closure()
            if self.phase == "backward":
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
                self._failed_micro_batch = self._micro_batch
            if self._tracer:
                sinks = [dtensor.local(tensor) for name, tensor in tensors if name in bad]
                self._cause = self._tracer.find_cause(sinks)
        # The other ranks would wait for ever in their next collective.
        if not self.collective:
            raise _StopReplay

    def _untraced(self) -> AbstractContextManager[object]:
        return self._tracer.paused() if self._tracer else nullcontext()
