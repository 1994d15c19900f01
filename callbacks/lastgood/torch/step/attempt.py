"""One attempt in PyTorch: veto a bad update before it is made, and undo the rest of the step."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor
from lastgood.detection.monitor import size_of
from lastgood.runtime.controller import COLLAPSED_SCALE, Controller
from lastgood.runtime.incidents import Rejection
from lastgood.runtime.step_flags import StepFlags
from lastgood.torch import _compat, dtensor
from lastgood.torch.checks.step_checks import StepChecks
from lastgood.torch.state import TensorIndex
from lastgood.torch.step import updates
from lastgood.torch.undo import saved_state

# When the state is copied ahead of an update. "everything" is for weights that something besides
# the optimizers changes, and copies them ahead of the forward pass.
Copying = Literal["never", "if it may fail", "always", "everything"]
Closure = Callable[[], Any]


class _Veto(BaseException):
    """Leaves an optimizer's step from inside its closure. Zeroed gradients would be no skip."""


class Attempt:
    """From before the first forward pass to the verdict.

    Attributes:
        overdue: What was found too late to tell the other processes. The next attempt does.
    """

    def __init__(
        self, inventory: TensorIndex, findings: StepChecks, run: Controller, copying: Copying
    ) -> None:
        self.inventory = inventory
        self.findings = findings
        self.offered: list[Optimizer] = []
        self.updated = self.torn = self.uncopied = self.loss_came_late = False
        self.copy_error: str | None = None
        self.overdue: tuple[BadTensor, ...] = ()
        self._run = run
        self._copying = copying
        self._alarm: Rejection | None = None
        self._agreed: StepFlags | None = None
        self._safe = self._foreseen = False
        self._copies: dict[int, saved_state.SavedState] = {}
        self._before = saved_state.before_forward(
            inventory, copying == "everything", copying == "never"
        )

    @property
    def sizes(self) -> dict[str, float]:
        return self._agreed.sizes if self._agreed else self.findings.sizes

    def also_undo(self, earlier: saved_state.SavedState) -> None:
        self._before = saved_state.SavedGroup(self._before, earlier)

    def mend(self) -> None:
        """Between micro-batches: takes bad values out of the buffers before anything uses them."""
        self.findings.between_batches()
        if self.findings.bad:
            self._before.restore()

    @torch.compiler.disable(recursive=False)
    def step(self, optimizer: Optimizer, step: Callable[..., Any], closure: Closure | None) -> Any:
        """Runs `step`, the optimizer's own, unless the attempt is bad by then.

        Under `torch.compile`, that and the closure are still compiled, and the checks are not.
        """
        self.offered.append(optimizer)
        with ExitStack() as back_off:
            try:
                if closure is None:
                    self._admit(optimizer, None)
                    self._prepare(optimizer, back_off)
                    result = step()
                elif updates.is_predictable(optimizer):
                    result = step(closure=partial(self._closure, optimizer, closure, back_off))
                else:
                    self._safe = False
                    self._prepare(optimizer, back_off)
                    back_off.callback(setattr, self.findings, "searching", False)
                    result = step(closure=partial(self._closure, optimizer, closure, None))
            except _Veto as veto:
                self.torn = False
                return veto.args[0]
        self.torn, self.updated = False, True
        self.findings.updated(self._foreseen)
        return result

    def judge(self) -> Rejection | None:
        """None for a healthy step. Otherwise the step is undone, as far as that can be done."""
        inventory, findings, remark = self.inventory, self.findings, ""
        loss_was_bad = "loss" in findings.bad
        findings.at_the_end()
        if not findings.bad and self._scale_collapsed():
            remark = "the loss scale has collapsed"
            findings.note(inventory.gradients(inventory.parts.optimizers))
        bad = bool(findings.bad or remark)
        if self._agreed and (self._agreed.bad or self._alarm):
            bad = bool(self._agreed.bad)
        elif self._agreed and not self._agreed.risky:
            # The update was foreseen to be safe, which is not worth a second collective.
            self.overdue, bad = tuple(findings.bad.values()), False
        else:
            bad = self._agree(bad)
        alarm = None if bad else self._alarm or self._run.screen(self.sizes)
        if not (bad or alarm):
            return None

        tensors = tuple(findings.bad.values())
        self.loss_came_late = "loss" in findings.bad and not loss_was_bad and bool(self.offered)
        undone = self.undo() and not self._run.rules.judge(self._run.backend.suspects())
        if findings.saw_loss or self.offered:
            # Or NaN would live on in a loop that accumulates over several attempts.
            for _, gradient in inventory.gradients(inventory.parts.optimizers):
                dtensor.local(gradient).detach().zero_()
        return (alarm or Rejection(tensors, remark=remark))._replace(undone=undone)

    def undo(self) -> bool:
        """Says whether every update was taken back."""
        saved_state.SavedGroup(*reversed(self._copies.values()), self._before).restore()
        return not self.uncopied

    @torch.compiler.disable(recursive=False)
    def _closure(self, optimizer: Optimizer, closure: Closure, back_off: ExitStack | None) -> Any:
        loss = closure()
        self._admit(optimizer, loss)
        # As late as can be, since the closure may itself read or set the learning rate.
        if back_off is not None:
            self._prepare(optimizer, back_off)
        else:
            self.findings.searching = True  # LBFGS goes on to try points that may be far off
        return loss

    @torch.compiler.disable
    def _admit(self, optimizer: Optimizer, loss: Any) -> None:
        findings, several = self.findings, len(self.inventory.parts.optimizers) > 1
        findings.before_update(optimizer)
        foreseeable = findings.saw_loss and updates.is_predictable(optimizer) and not several
        self._foreseen = foreseeable and not updates.may_fail(optimizer, findings.largest)
        findings.foresee(self._foreseen)
        safe = self._copying == "never" or (self._copying == "if it may fail" and self._foreseen)
        bad = self._agree(bool(findings.bad), risky=not safe)
        self._safe = not self._agreed.risky if self._agreed else safe
        # An update that is copied first may as well run: if it overflows, a diagnosis says why.
        if self._safe and not (bad or self._alarm):
            self._alarm = self._run.screen(self.sizes)
        if bad or self._alarm:
            _compat.mark_stepped(optimizer)
            raise _Veto(loss)

    @torch.compiler.disable
    def _prepare(self, optimizer: Optimizer, back_off: ExitStack) -> None:
        self._run.signals.hold()
        if id(optimizer) not in self._copies:
            if self._safe or self._copying == "never":
                self.uncopied = True
            else:
                self._copy(optimizer)
        if (scale := self._run.ladder.lr_scale) != 1:
            back_off.enter_context(updates.backed_off(optimizer, scale))
        self.torn = True

    def _agree(self, bad: bool, risky: bool = False) -> bool:
        """Whether the attempt is bad in any process."""
        run, earlier, findings = self._run, self._agreed, self.findings
        if run.team.size == 1:
            return bad
        if earlier and earlier.bad:
            return True
        size = size_of(findings.norms or [])
        self._agreed = run.agree(findings.sizes, bad, risky or bool(earlier), size)
        return bool(self._agreed.bad)

    def _copy(self, optimizer: Optimizer) -> None:
        try:
            self._copies[id(optimizer)] = saved_state.before_update(optimizer)
        except (MemoryError, RuntimeError) as error:
            self.uncopied, self.copy_error = True, type(error).__name__

    def _scale_collapsed(self) -> bool:
        """Also notes an ordinary overflow, after which the weights have not moved."""
        fallen = [before for before, after in self.findings.scales if after < before]
        self.updated = self.updated and not fallen
        return any(before < COLLAPSED_SCALE for before in fallen)
