"""One attempt in PyTorch: veto a bad update before it is made, and undo the rest of the step."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor
from lastgood.core.stats import StepStats
from lastgood.detection import loss_scale
from lastgood.diagnosis.raised import RaisedError
from lastgood.runtime.protocols import GetProbe, Rejection, StepCheck
from lastgood.runtime.run import Run
from lastgood.torch import _compat, dtensor, lr_backoff, optimizers
from lastgood.torch.checks import fused
from lastgood.torch.checks.step_checks import StepChecks
from lastgood.torch.state import TensorIndex
from lastgood.torch.step.late import LateUpdate
from lastgood.torch.step.phase import PhaseTracker, StepPhase
from lastgood.torch.step.step_backup import CopyPolicy, StepBackup

Closure = Callable[[], Any]

_GRADIENTS_GONE = "it looked bad, and the loop changed its gradients before the late verdict"


class _Veto(BaseException):
    """Leaves an optimizer's step from inside its closure. Zeroed gradients would be no skip."""

    def __init__(self, loss: object) -> None:
        self.loss = loss


class Attempt:
    """One step, from before its first forward pass to the verdict.

    Args:
        late_limits: The spike limits, if the verdict on the first update may be left unread.

    Attributes:
        called: For each call to a guarded `optimizer.step`, that optimizer's position.
        losses_before_update: Those that went into a backward pass ahead of the first such call.
        updated: An update has been made.
        bypassed: An optimizer's weights have moved with no such call.
        error: What the step raised because of a bad value.
        loss_came_late: The loss was seen to be bad only after the update.
        unreported: What was found too late to tell the other ranks. The next attempt does.
    """

    def __init__(
        self,
        index: TensorIndex,
        checks: StepChecks,
        backup: StepBackup,
        run: Run,
        phase: PhaseTracker,
        lr_scale: float,
        distributed: bool,
        late_limits: Mapping[str, float] | None = None,
    ) -> None:
        self.index = index
        self.checks = checks
        self.backup = backup
        self.lr_scale = lr_scale
        self.micro_batches_done = 0
        self.called: list[int] = []
        self.losses_before_update = 0
        self.updated = False
        self.bypassed = False
        self.error: RaisedError | None = None
        self.loss_came_late = False
        self.unreported: tuple[BadTensor, ...] = ()
        self._run = run
        self._phase = phase
        self._distributed = distributed
        self._late_limits = late_limits
        self._late: LateUpdate | None = None
        self._first_vetoed: int | None = None
        self._divergence: Rejection | None = None
        self._agreed: StepCheck | None = None  # from the last all-reduce of several ranks
        self._update_is_safe = False
        # An update that passes the patch by can only be shortened once the step is over.
        self._update_starts = []
        if lr_scale != 1 and backup.copies_early:
            self._update_starts = [lr_backoff.UpdateStart(o) for o in index.state.optimizers]

    @property
    def stats(self) -> StepStats:
        return self._agreed.stats if self._agreed else self.checks.stats

    @property
    def is_bad(self) -> bool:
        return bool(self.checks.bad) or self.error is not None

    @property
    def all_ranks_know_it_is_bad(self) -> bool:
        return self._agreed is not None and self._agreed.bad

    @property
    def failed_optimizers(self) -> set[int]:
        """The positions of those whose update has failed, as far as that can be told."""
        if self._first_vetoed is not None:
            return {self._first_vetoed}
        if self.error and self.called:
            return set(range(len(self.index.state.optimizers))) - set(self.called)
        return set(self.called)

    @property
    def has_unread_verdict(self) -> bool:
        return self._late is not None

    @torch.compiler.disable
    def read_late_verdict(self) -> None:
        """Waits for it, if there is one. An update that the device has vetoed is offered again."""
        late, self._late = self._late, None
        if late is None:
            return
        if readings := late.read():
            self.checks.take_update_check(late.check, readings)
            return
        self.updated = False
        self.backup.irreversible = False
        if not late.gradients.intact:
            self.checks.add_recorded_gradients()
            self._divergence = Rejection(remark=_GRADIENTS_GONE)
        self.called.clear()
        with late.as_it_was():
            self.step_optimizer(late.check.optimizer, late.step, None)

    def check_so_far(self) -> bool:
        """Says whether the step is bad, and if so takes the bad values out of the buffers."""
        self.read_late_verdict()
        self.checks.read_so_far()
        if self.is_bad:
            self.backup.before_forward.restore()
        return self.is_bad

    @torch.compiler.disable(recursive=False)
    def step_optimizer(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Closure | None
    ) -> Any:
        """Runs `step`, the optimizer's own, unless the attempt is bad by then.

        Under `torch.compile`, that and the closure are still compiled, and the checks are not.
        """
        self.read_late_verdict()
        self.called.append(self.index.optimizer_positions.get(id(optimizer), 0))
        with ExitStack() as during_update:
            try:
                if closure is None:
                    self._check_and_begin_update(optimizer, None, during_update, step)
                    result = step()
                elif optimizers.is_predictable(optimizer):
                    checked = partial(self._closure, optimizer, closure, during_update, step)
                    result = step(closure=checked)
                else:
                    # It may change its state before it calls the closure, and call that many times.
                    self._begin_update_ahead(optimizer, during_update)
                    during_update.callback(setattr, self.checks, "in_line_search", False)
                    result = step(closure=partial(self._line_search_closure, optimizer, closure))
            except _Veto as veto:
                self.end_update(completed=False)
                return veto.loss
        self.end_update(completed=True)
        return result

    def judge(self, verify: bool, get_probe: GetProbe) -> Rejection | None:
        """None for a healthy step. Otherwise the step is undone, as far as that can be done.

        `verify` asks whether any optimizer that was not called has moved its weights all the same.
        """
        checks = self.checks
        loss_was_bad = "loss" in checks.bad
        if verify or not self.called or self._update_starts:
            self._find_bypassed_updates()
        checks.after_step()
        remark = self.error.summary if self.error else ""
        # A loss scale falls after an overflow, and the scaler has then left the update out.
        fallen = [before for before, after in checks.loss_scales if after < before]
        if fallen and not self.is_bad:
            self.updated = False
            if min(fallen) < loss_scale.MIN_USEFUL_SCALE:
                remark = loss_scale.COLLAPSED
                checks.check_exactly(self.index.gradients())

        if self._is_bad_on_any_rank(bool(checks.bad or remark)):
            rejection: Rejection | None = Rejection(tuple(checks.bad.values()), remark=remark)
        else:
            rejection = self._divergence or self._run.judge(self.stats, get_probe)
        if rejection is None:
            return None

        self.loss_came_late = "loss" in checks.bad and not loss_was_bad and bool(self.called)
        undone = self.backup.undo()
        if checks.losses_seen or self.called or self.error:
            # Or NaN would live on in a loop that accumulates over several attempts.
            for _, gradient in self.index.gradients():
                dtensor.local(gradient).detach().zero_()
        return rejection._replace(undone=undone)

    @torch.compiler.disable
    def end_update(self, completed: bool) -> None:
        if self._phase.current is StepPhase.UPDATING:
            self._phase.advance(StepPhase.UPDATED)
            self.backup.after_update()
        if completed:
            self.updated = True
            if self._update_is_safe:
                self.checks.after_safe_update()

    def _find_bypassed_updates(self) -> None:
        for position in set(range(len(self.index.state.optimizers))) - set(self.called):
            if self.backup.weights.moved(position):
                self.bypassed = True
                self.updated = True
                if self._update_starts:
                    self._update_starts[position].scale_update(self.lr_scale)
        if self.bypassed and not self.index.state.scalers:
            self.checks.add_recorded_gradients()

    @torch.compiler.disable(recursive=False)
    def _closure(
        self, optimizer: Optimizer, closure: Closure, during_update: ExitStack, step: Closure
    ) -> Any:
        loss = closure()
        # As late as can be, since the closure may itself read or set the learning rate.
        self._check_and_begin_update(optimizer, loss, during_update, step)
        return loss

    @torch.compiler.disable(recursive=False)
    def _line_search_closure(self, optimizer: Optimizer, closure: Closure) -> Any:
        loss = closure()
        self._check_and_begin_update(optimizer, loss, None)
        self.checks.in_line_search = True  # LBFGS goes on to try points that may be far off
        return loss

    @torch.compiler.disable
    def _check_and_begin_update(
        self,
        optimizer: Optimizer,
        loss: object,
        during_update: ExitStack | None,
        step: Closure | None = None,
    ) -> None:
        """Raises `_Veto` if the attempt is bad. With no `during_update`, the update has begun."""
        checks = self.checks
        policy = self.backup.policy
        foreseeable = (
            checks.losses_seen > 0
            and len(self.index.state.optimizers) == 1
            and optimizers.is_predictable(optimizer)
            and not optimizers.may_fail(optimizer)
        )
        # A state that is copied is read after the step, when whatever spoilt it can be undone.
        # So is one that hooks may write to within the update.
        with_state = (
            foreseeable and policy < CopyPolicy.ALWAYS and not _compat.has_step_hooks(optimizer)
        )
        check = checks.launch_update_check(optimizer, with_state)
        self.losses_before_update = self.losses_before_update or checks.backward_losses
        limits, self._late_limits = self._late_limits, None
        if limits is not None and step and during_update is not None:
            usual = with_state and optimizers.is_moderate(checks.largest_norm) and not self.is_bad
            if usual and LateUpdate.is_possible(check):
                self._begin_late_update(LateUpdate(check, step, limits), during_update)
                return
        checks.take_update_check(check, fused.read(check.launched.groups))
        self._update_is_safe = foreseeable and optimizers.is_moderate(checks.largest_norm)
        checks.expect_update(self._update_is_safe)
        needs_copy = policy is not CopyPolicy.NEVER and not (
            policy is CopyPolicy.IF_RISKY and self._update_is_safe
        )
        bad = self._all_reduce(self.is_bad, risky=needs_copy)
        if self._agreed:
            needs_copy = self._agreed.risky
        if policy is not CopyPolicy.NEVER and not (needs_copy or bad):
            needs_copy = self._run.would_try(self.stats)
        # An update that is copied first may as well run: if it overflows, a diagnosis says why.
        if not (needs_copy or bad or self._divergence):
            self._divergence = self._run.judge(self.stats)
        if bad or self._divergence:
            if self._first_vetoed is None:
                self._first_vetoed = self.called[-1]
            _compat.mark_stepped(optimizer)
            raise _Veto(loss)
        if during_update is not None:
            self._begin_update(optimizer, during_update, needs_copy)

    def _begin_late_update(self, late: LateUpdate, during_update: ExitStack) -> None:
        self._late = late
        self._update_is_safe = True
        self.checks.expect_update(safe=True)
        during_update.enter_context(late.flagged())
        self._begin_update(late.check.optimizer, during_update, needs_copy=False)

    @torch.compiler.disable
    def _begin_update_ahead(self, optimizer: Optimizer, during_update: ExitStack) -> None:
        self._begin_update(optimizer, during_update, needs_copy=True)

    def _begin_update(
        self, optimizer: Optimizer, during_update: ExitStack, needs_copy: bool
    ) -> None:
        self._phase.advance(StepPhase.UPDATING)
        self.backup.before_update(optimizer, needs_copy)
        if self.lr_scale != 1:
            during_update.enter_context(lr_backoff.scaled_update(optimizer, self.lr_scale))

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
        weight_norm = self._run.state.monitor.size_of(self.checks.weight_norms or [])
        check = StepCheck(self.checks.stats, bad_here, risky or earlier is not None, weight_norm)
        self._agreed = self._run.agree(check)
        return self._agreed.bad
