"""One attempt in PyTorch: veto a bad update before it is made, and undo the rest of the step."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor, Phase
from lastgood.core.spikes import GRADIENT, LOSS
from lastgood.run.ballot import Ballot
from lastgood.run.coordinator import COLLAPSED_SCALE, Coordinator
from lastgood.run.inquest import Verdict
from lastgood.run.rules import Suspect
from lastgood.run.trend import size_of
from lastgood.torch import held, private, shards, update
from lastgood.torch.parts import Inventory
from lastgood.torch.scan import Scanner

Closure = Callable[[], Any]


class _Veto(BaseException):
    """Leaves an optimizer's step from inside its closure. Zeroed gradients would be no skip."""


class Attempt:
    """From before the first forward pass to the verdict.

    Args:
        careful: Copy the state ahead of every update, and not only of those that may fail.
        everything: Copy all weights now, since something besides the optimizers changes them.
        largest: The greatest norm in the state.
        overdue: What the attempt before found too late to tell the other processes.
    """

    def __init__(
        self,
        inventory: Inventory,
        scan: Scanner,
        run: Coordinator,
        *,
        careful: bool,
        everything: bool,
        largest: float,
        overdue: tuple[BadTensor, ...],
    ) -> None:
        self.inventory = inventory
        self.largest = largest
        self.offered: list[Optimizer] = []
        self.updated = False
        self.torn = False
        self.uncopied = False
        self.copy_error: str | None = None
        self.saw_loss = False
        self.loss_came_late = False
        self.gradients_were_bad = False
        self._run = run
        self._alarm: Verdict | None = None
        self._gradient_norms: dict[int, float] = {}
        self._sum: Tensor | None = None
        self._summed_backward = False
        self._searching: Optimizer | None = None
        self._scan = scan
        self._rules = run.rules
        self._lr_scale = run.ladder.lr_scale
        self._signals = run.signals
        self._careful = careful or len(inventory.parts.optimizers) > 1
        self._losses: list[Tensor] = []
        self._unclipped: tuple[BadTensor, ...] = ()
        self._bad = {bad.name: bad for bad in overdue}
        self._agreed: Ballot | None = None
        self.overdue: tuple[BadTensor, ...] = ()
        self._copies: dict[int, held.Held] = {}
        self._before = held.before_forward(inventory, everything)
        self._scales = [(s, private.scale_of(s)) for s in inventory.parts.scalers]

    @property
    def phase(self) -> Phase:
        """The first part of the step that was seen to be bad."""
        if "loss" in self._bad:
            return "forward"
        return "backward" if any(name.endswith(".grad") for name in self._bad) else "update"

    def also_undo(self, earlier: held.Held) -> None:
        self._before = held.Bundle(self._before, earlier)

    @property
    def sizes(self) -> dict[str, float]:
        return self._agreed.sizes if self._agreed else self._own_sizes()

    @property
    def found_bad(self) -> bool:
        """Whether this process saw anything wrong by itself."""
        return bool(self._bad)

    def _own_sizes(self) -> dict[str, float]:
        sizes = {} if self._sum is None else {LOSS: self._sum.item()}
        if self._gradient_norms:
            sizes[GRADIENT] = math.hypot(*self._gradient_norms.values())
        return sizes

    def add_loss(self, loss: Tensor, backward: bool = False) -> None:
        """`backward` is set for a loss as a backward pass gets it, and so as a scaler scaled it."""
        self.saw_loss = True
        loss = shards.local(loss).detach()
        if self._scales and loss.dtype is torch.float16:
            # Scaling it may overflow in a step whose gradients are sound.
            loss = loss.nan_to_num(math.nan)
        self._losses.append(loss)
        # A step shows one loss twice if it also returns it, or watches it. LBFGS tries many.
        if id(self._searching) in self._gradient_norms or (self._summed_backward and not backward):
            return
        value = loss.real.float().mean()
        if backward and self._scales:
            scaler, scale = self._scales[0]
            value = value / (scaler.get_scale() if scale is None else scale.to(value.device))
        first = self._sum is None or backward != self._summed_backward
        self._sum = value if first else value + self._sum.to(value.device)  # type: ignore[union-attr]
        self._summed_backward = backward

    def read_gradients(self) -> None:
        """Call after a backward pass: clipping by value hides an Inf, and by norm spreads a NaN."""
        gradients = self.inventory.gradients(self.inventory.parts.optimizers)
        self._unclipped = self._rules.judge(self._scan(gradients).suspects)
        self.gradients_were_bad = bool(self._unclipped)

    def mend(self) -> None:
        """Between micro-batches: takes bad values out of the buffers before anything uses them."""
        self._note(self._scan([*self._new_losses(), *self.inventory.buffers()]).suspects)
        if self._bad:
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
                elif update.is_predictable(optimizer):
                    result = step(closure=partial(self._closure, optimizer, closure, back_off))
                else:
                    self._prepare(optimizer, back_off)
                    self._searching = optimizer
                    back_off.callback(setattr, self, "_searching", None)
                    result = step(closure=partial(self._closure, optimizer, closure, None))
            except _Veto as veto:
                self.torn = False
                return veto.args[0]
        self.torn, self.updated = False, True
        return result

    def judge(self) -> Verdict | None:
        """None for a healthy step. Otherwise the step is undone, as far as that can be done."""
        inventory, remark, loss_was_bad = self.inventory, "", "loss" in self._bad
        if self._bad:
            self._note(self._scan(self._new_losses()).suspects)
        else:
            scan = self._scan([*self._new_losses(), *inventory.state()])
            self._note(scan.suspects)
            self.largest = max(scan.norms.values(), default=0.0)
        if not self._bad and self._scale_collapsed():
            remark = "the loss scale has collapsed"
            self._note(self._scan(inventory.gradients(inventory.parts.optimizers)).suspects)
        bad = bool(self._bad or remark)
        if self._agreed and (self._agreed.bad or self._alarm):
            bad = bool(self._agreed.bad)
        elif self._agreed and not self._agreed.risky:
            # The update was foreseen to be safe, which is not worth a second collective.
            self.overdue, bad = tuple(self._bad.values()), False
        else:
            bad = self._agree(bad)
        alarm = None if bad else self._alarm or self._run.screen(self.sizes)
        if not (bad or alarm):
            return None

        self.loss_came_late = "loss" in self._bad and not loss_was_bad and bool(self.offered)
        undone = self.undo() and not self._rules.judge(self._scan(inventory.state()).suspects)
        if self.saw_loss or self.offered:
            # Or NaN would live on in a loop that accumulates over several attempts.
            for _, gradient in inventory.gradients(inventory.parts.optimizers):
                shards.local(gradient).detach().zero_()
        return (alarm or Verdict(tuple(self._bad.values()), remark=remark))._replace(undone=undone)

    def undo(self) -> bool:
        """Says whether every update was taken back."""
        held.Bundle(*reversed(self._copies.values()), self._before).restore()
        return not self.uncopied

    @torch.compiler.disable(recursive=False)
    def _closure(self, optimizer: Optimizer, closure: Closure, back_off: ExitStack | None) -> Any:
        loss = closure()
        self._admit(optimizer, loss)
        # As late as can be, since the closure may itself read or set the learning rate.
        if back_off is not None:
            self._prepare(optimizer, back_off)
        return loss

    @torch.compiler.disable
    def _admit(self, optimizer: Optimizer, loss: Any) -> None:
        # A fused optimizer gets scaled gradients from a GradScaler, and skips an overflow itself.
        left_to_scaler = getattr(optimizer, "found_inf", None) is not None
        gradients = [] if left_to_scaler else list(self.inventory.gradients([optimizer]))
        scan = self._scan([*self._new_losses(), *gradients, *self.inventory.buffers()])
        self.largest = max(self.largest, *scan.norms.values(), 0.0)
        own = {name for name, _ in gradients}
        norm = math.hypot(*(scan.norms.get(name, 0.0) for name in own))
        self._gradient_norms.setdefault(id(optimizer), norm)
        unclipped = [bad for bad in self._unclipped if bad.name in own]
        self._note([s for s in scan.suspects if not (unclipped and s.name in own)])
        for tensor in unclipped:
            self._bad.setdefault(tensor.name, tensor)
        self._unclipped = tuple(bad for bad in self._unclipped if bad.name not in own)
        # An update that is copied first may as well run: if it overflows, a diagnosis says why.
        risky = not self._goes_uncopied(optimizer)
        bad = self._agree(bool(self._bad), risky)
        if not (bad or self._alarm or (self._agreed.risky if self._agreed else risky)):
            self._alarm = self._run.screen(self.sizes)
        if bad or self._alarm:
            private.mark_stepped(optimizer)
            raise _Veto(loss)

    @torch.compiler.disable
    def _prepare(self, optimizer: Optimizer, back_off: ExitStack) -> None:
        self._signals.hold()
        if id(optimizer) not in self._copies:
            if self._goes_uncopied(optimizer):
                self.uncopied = True
            else:
                self._copy(optimizer)
        if self._lr_scale != 1:
            back_off.enter_context(update.backed_off(optimizer, self._lr_scale))
        self.torn = True

    def _agree(self, bad: bool, risky: bool = False) -> bool:
        """Whether the attempt is bad in any process."""
        run, earlier = self._run, self._agreed
        if run.team.size == 1:
            return bad
        if earlier and earlier.bad:
            return True
        size = size_of(run.backend.measure()) if run.past.trend.ends_block else 0.0
        self._agreed = run.agree(self._own_sizes(), bad, risky or bool(earlier), size)
        return bool(self._agreed.bad)

    def _goes_uncopied(self, optimizer: Optimizer) -> bool:
        if self._agreed and self._agreed.risky:
            return False
        foreseeable = self.saw_loss and update.is_predictable(optimizer) and not self._careful
        return foreseeable and not update.may_fail(optimizer, self.largest)

    def _copy(self, optimizer: Optimizer) -> None:
        try:
            self._copies[id(optimizer)] = held.before_update(optimizer)
        except (MemoryError, RuntimeError) as error:
            self.uncopied, self.copy_error = True, type(error).__name__

    def _scale_collapsed(self) -> bool:
        """Also notes an ordinary overflow, after which the weights have not moved."""
        for scaler, before in self._scales:
            if before is not None and scaler.get_scale() < before.item():
                self.updated = False
                if before.item() < COLLAPSED_SCALE:
                    return True
        return False

    def _new_losses(self) -> list[tuple[str, Tensor]]:
        losses, self._losses = self._losses, []
        return [("loss", loss) for loss in losses]

    def _note(self, suspects: list[Suspect]) -> None:
        for bad in self._rules.judge(suspects):
            self._bad.setdefault(bad.name, bad)
