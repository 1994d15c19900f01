"""One attempt in PyTorch: veto a bad update before it is made, and undo the rest of the step."""

from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor
from lastgood.core.stats import StepStats, mean_norm
from lastgood.detection import loss_scale
from lastgood.runtime.controller import Controller
from lastgood.runtime.protocols import Rejection, StepCheck
from lastgood.torch import _compat, dtensor, optimizers
from lastgood.torch.checks.step_checks import StepChecks
from lastgood.torch.state import TensorIndex
from lastgood.torch.step.phase import PhaseTracker, StepPhase
from lastgood.torch.undo import saved_state
from lastgood.torch.undo.saved_state import SavedGroup, SavedState

Closure = Callable[[], Any]


class CopyPolicy(Enum):
    """When the weights and the optimizer's state are copied, so that an update can be undone."""

    NEVER = auto()
    IF_RISKY = auto()  # ahead of an update that may fail
    ALWAYS = auto()  # ahead of every update
    BEFORE_FORWARD = auto()  # the weights even earlier, since something else changes them too


class _Veto(BaseException):
    """Leaves an optimizer's step from inside its closure. Zeroed gradients would be no skip."""

    def __init__(self, loss: object) -> None:
        self.loss = loss


class Attempt:
    """One step, from before its first forward pass to the verdict.

    Attributes:
        optimizer_calls: The calls to a guarded `optimizer.step`, vetoed ones included.
        updated: An update has been made.
        irreversible: An update has begun with no copy to go back to.
        copy_error: Why a copy that was needed could not be made.
        loss_came_late: The loss was seen to be bad only after the update.
        unreported: What was found too late to tell the other ranks. The next attempt does.
    """

    def __init__(
        self,
        index: TensorIndex,
        checks: StepChecks,
        controller: Controller,
        phase: PhaseTracker,
        copy_policy: CopyPolicy,
        lr_scale: float,
        distributed: bool,
    ) -> None:
        self.index = index
        self.checks = checks
        self.micro_batches_done = 0
        self.optimizer_calls = 0
        self.updated = False
        self.irreversible = False
        self.copy_error: str | None = None
        self.loss_came_late = False
        self.unreported: tuple[BadTensor, ...] = ()
        self._controller = controller
        self._phase = phase
        self._copy_policy = copy_policy
        self._lr_scale = lr_scale
        self._distributed = distributed
        self._divergence: Rejection | None = None
        self._agreed: StepCheck | None = None  # from the last all-reduce of several ranks
        self._update_is_safe = False
        self._before_updates: dict[int, SavedState] = {}  # by optimizer
        self._before_forward = saved_state.before_forward(
            index,
            all_weights=copy_policy is CopyPolicy.BEFORE_FORWARD,
            low_memory=copy_policy is CopyPolicy.NEVER,
        )

    @property
    def stats(self) -> StepStats:
        return self._agreed.stats if self._agreed else self.checks.stats

    def also_undo(self, earlier: SavedState) -> None:
        """Adds a copy from before the attempt began, for an undo to go back to."""
        self._before_forward = SavedGroup(self._before_forward, earlier)

    def end_micro_batch(self) -> None:
        """Takes bad values out of the buffers before the next micro-batch uses them."""
        self.micro_batches_done += 1
        self.checks.after_micro_batch()
        if self.checks.bad:
            self._before_forward.restore()

    @torch.compiler.disable(recursive=False)
    def step_optimizer(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Closure | None
    ) -> Any:
        """Runs `step`, the optimizer's own, unless the attempt is bad by then.

        Under `torch.compile`, that and the closure are still compiled, and the checks are not.
        """
        self.optimizer_calls += 1
        with ExitStack() as during_update:
            try:
                if closure is None:
                    self._check_and_begin_update(optimizer, None, during_update)
                    result = step()
                elif optimizers.is_predictable(optimizer):
                    result = step(closure=partial(self._closure, optimizer, closure, during_update))
                else:
                    # It may change its state before it calls the closure, and call that many times.
                    self._begin_update_ahead(optimizer, during_update)
                    during_update.callback(setattr, self.checks, "in_line_search", False)
                    result = step(closure=partial(self._line_search_closure, optimizer, closure))
            except _Veto as veto:
                self._end_update(completed=False)
                return veto.loss
        self._end_update(completed=True)
        return result

    def judge(self) -> Rejection | None:
        """None for a healthy step. Otherwise the step is undone, as far as that can be done."""
        checks = self.checks
        loss_was_bad = "loss" in checks.bad
        checks.after_step()
        remark = ""
        # A loss scale falls after an overflow, and the scaler has then left the update out.
        fallen = [before for before, after in checks.loss_scales if after < before]
        if fallen and not checks.bad:
            self.updated = False
            if min(fallen) < loss_scale.MIN_USEFUL_SCALE:
                remark = loss_scale.COLLAPSED
                checks.check_exactly(self.index.gradients())

        if self._is_bad_on_any_rank(bool(checks.bad or remark)):
            rejection: Rejection | None = Rejection(tuple(checks.bad.values()), remark=remark)
        else:
            rejection = self._divergence or self._controller.judge(self.stats)
        if rejection is None:
            return None

        self.loss_came_late = "loss" in checks.bad and not loss_was_bad and self.optimizer_calls > 0
        undone = self.undo()
        if checks.saw_loss or self.optimizer_calls:
            # Or NaN would live on in a loop that accumulates over several attempts.
            for _, gradient in self.index.gradients():
                dtensor.local(gradient).detach().zero_()
        return rejection._replace(undone=undone)

    def undo(self) -> bool:
        """Restores what was copied, and says whether that took back every update."""
        SavedGroup(*reversed(self._before_updates.values()), self._before_forward).restore()
        return not self.irreversible

    @torch.compiler.disable(recursive=False)
    def _closure(self, optimizer: Optimizer, closure: Closure, during_update: ExitStack) -> Any:
        loss = closure()
        # As late as can be, since the closure may itself read or set the learning rate.
        self._check_and_begin_update(optimizer, loss, during_update)
        return loss

    @torch.compiler.disable(recursive=False)
    def _line_search_closure(self, optimizer: Optimizer, closure: Closure) -> Any:
        loss = closure()
        self._check_and_begin_update(optimizer, loss, None)
        self.checks.in_line_search = True  # LBFGS goes on to try points that may be far off
        return loss

    @torch.compiler.disable
    def _check_and_begin_update(
        self, optimizer: Optimizer, loss: object, during_update: ExitStack | None
    ) -> None:
        """Raises `_Veto` if the attempt is bad. With no `during_update`, the update has begun."""
        checks = self.checks
        checks.before_update(optimizer)
        self._update_is_safe = (
            checks.saw_loss
            and len(self.index.state.optimizers) == 1
            and optimizers.is_predictable(optimizer)
            and not optimizers.may_fail(optimizer, checks.largest_norm)
        )
        checks.expect_update(self._update_is_safe)
        needs_copy = self._copy_policy is not CopyPolicy.NEVER and not (
            self._copy_policy is CopyPolicy.IF_RISKY and self._update_is_safe
        )
        bad = self._all_reduce(bool(checks.bad), risky=needs_copy)
        if self._agreed:
            needs_copy = self._agreed.risky
        # An update that is copied first may as well run: if it overflows, a diagnosis says why.
        if not (needs_copy or bad or self._divergence):
            self._divergence = self._controller.judge(self.stats)
        if bad or self._divergence:
            _compat.mark_stepped(optimizer)
            raise _Veto(loss)
        if during_update is not None:
            self._begin_update(optimizer, during_update, needs_copy)

    @torch.compiler.disable
    def _begin_update_ahead(self, optimizer: Optimizer, during_update: ExitStack) -> None:
        self._begin_update(optimizer, during_update, needs_copy=True)

    def _begin_update(
        self, optimizer: Optimizer, during_update: ExitStack, needs_copy: bool
    ) -> None:
        self._phase.advance(StepPhase.UPDATING)
        if id(optimizer) not in self._before_updates:
            if needs_copy and self._copy_policy is not CopyPolicy.NEVER:
                self._copy(optimizer)
            else:
                self.irreversible = True
        if self._lr_scale != 1:
            during_update.enter_context(optimizers.scaled_update(optimizer, self._lr_scale))

    @torch.compiler.disable
    def _end_update(self, completed: bool) -> None:
        if self._phase.current is StepPhase.UPDATING:
            self._phase.advance(StepPhase.UPDATED)
        if completed:
            self.updated = True
            if self._update_is_safe:
                self.checks.after_safe_update()

    def _copy(self, optimizer: Optimizer) -> None:
        try:
            self._before_updates[id(optimizer)] = saved_state.before_update(optimizer)
        except (MemoryError, RuntimeError) as error:
            self.irreversible = True
            self.copy_error = type(error).__name__

    def _is_bad_on_any_rank(self, bad_here: bool) -> bool:
        """The verdict on finiteness at the end of the step, with an all-reduce if one is needed."""
        agreed = self._agreed
        if agreed and (agreed.bad or self._divergence):
            return agreed.bad
        if agreed and not agreed.risky:
            # The update was foreseen to be safe, which is not worth a second collective.
            self.unreported = tuple(self.checks.bad.values())
            return False
        return self._all_reduce(bad_here)

    def _all_reduce(self, bad_here: bool, risky: bool = False) -> bool:
        """Whether the attempt is bad on any rank."""
        if not self._distributed:
            return bad_here
        earlier = self._agreed
        if earlier and earlier.bad:
            return True
        weight_norm = mean_norm(self.checks.weight_norms or [])
        check = StepCheck(self.checks.stats, bad_here, risky or earlier is not None, weight_norm)
        self._agreed = self._controller.all_reduce(check)
        return self._agreed.bad
