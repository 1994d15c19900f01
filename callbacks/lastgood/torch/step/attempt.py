"""One attempt in PyTorch: veto a bad update before it is made, and undo the rest of the step."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor
from lastgood.detection import loss_scale
from lastgood.diagnosis.raised import RaisedError
from lastgood.runtime.capture import Capture
from lastgood.runtime.run import Run
from lastgood.runtime.verdict import Verdict
from lastgood.torch import _compat, dtensor, lr_backoff, optimizers
from lastgood.torch.capture import entries
from lastgood.torch.capture.attributes import PlainAttributes
from lastgood.torch.capture.room import is_out_of_memory
from lastgood.torch.checks import fused
from lastgood.torch.checks.fused import Launched, Readings
from lastgood.torch.checks.step_checks import StepChecks
from lastgood.torch.inventory import weight_norms
from lastgood.torch.state import TensorIndex
from lastgood.torch.step.late import Closure, LateUpdate
from lastgood.torch.window import TorchWindow

_GRADIENTS_GONE = "it looked bad, and the loop changed its gradients before the late verdict"


class StepPhase(Enum):
    """The phases of a step, in their usual order. Signals wait from UPDATING on."""

    IDLE = auto()  # between steps
    FORWARD_BACKWARD = auto()  # no optimizer has changed anything yet
    UPDATING = auto()  # inside an optimizer's step, so the state is half updated
    UPDATED = auto()  # an optimizer has stepped, and another may follow
    JUDGED = auto()  # from the verdict to the end of the step


class _Veto(BaseException):
    """Leaves an optimizer's step from inside its closure. Zeroed gradients would be no skip."""

    def __init__(self, loss: object) -> None:
        self.loss = loss


class Attempt:
    """One step, from before its first forward pass to the verdict.

    Args:
        enter: Takes the step to a phase.
        late_limits: The spike limits, if the verdict on the first update may be left unread.

    Attributes:
        called: For each call to a guarded `optimizer.step`, that optimizer's position.
        losses_before_update: Those that went into a backward pass ahead of the first such call.
        updated: An update has been made.
        irreversible: One has begun with no copy to go back to.
        bypassed: An optimizer's weights have moved with no such call.
        error: What the step raised because of a bad value.
        loss_came_late: The loss was seen to be bad only after the update.
        unreported: What was found too late to tell the other ranks. The next attempt does.
        norms_at_backward: The weights' ahead of this call's first backward pass, where in doubt.
        uncopied: The names of large tensors that `undo` has found changed.
    """

    def __init__(
        self,
        run: Run,
        index: TensorIndex,
        window: TorchWindow,
        enter: Callable[[StepPhase], None],
        lr_scale: float,
        late_limits: Mapping[str, float] | None,
    ) -> None:
        self.index = index
        self.window = window
        self.micro_batches_done = 0
        self.irreversible = False
        self.bypassed = False
        self.error: RaisedError | None = None
        self.loss_came_late = False
        self.unreported: dict[str, BadTensor] = {}
        self.uncopied: list[str] = []
        self._run = run
        self._inventory = window.inventory
        self._enter = enter
        self._lr_scale = lr_scale
        self._late_limits = late_limits
        self._requires_grad = [*map(attrgetter("requires_grad"), index.optimized)]
        self._written_outside = False
        self._begin_calls(window.weight_norms)
        self.writes_before = self._writes
        self.copied_early = window.may_bypass = self._inventory.copies_trained_early() and all(
            [self._copy(optimizer) for optimizer in index.state.optimizers]
        )
        # An update that passes the patch by can only be shortened once the step is over.
        shortened = index.state.optimizers if lr_scale != 1 and self.copied_early else ()
        self._update_starts = [lr_backoff.UpdateStart(o, self._lacks_room(o)) for o in shortened]

    def _begin_calls(self, weight_norms: Launched | None) -> None:
        """Sets all that begins anew if the calls are made again."""
        self.checks = StepChecks(self._inventory, self.index, self._run.state.step, weight_norms)
        self.called: list[int] = []
        self.losses_before_update = 0
        self.updated = False
        self.norms_at_backward: Launched | None = None
        self.late: LateUpdate | None = None
        self._verdict: Verdict | None = None  # from the last update's check, alike on all ranks
        self._first_vetoed: int | None = None
        self._update_is_safe = False
        self._trained: dict[tuple[int, ...], Capture] = {}  # by optimizer
        # How the weights were as the step began, or as its last update left them. An undo ends the
        # count of their writes, since a rerun then writes and restores.
        self._writes: int | None = _compat.total_version(self.index.trainable)
        self._norms: Readings | None = None

    @property
    def is_bad(self) -> bool:
        return bool(self.checks.bad) or self.error is not None

    @property
    def all_ranks_know_it_is_bad(self) -> bool:
        return self._verdict is not None and self._verdict.cause == "nonfinite"

    def before_backward(self) -> None:
        inventory = self._inventory
        if self.checks.adds_to_older_gradients is None:
            self.checks.note_older_gradients()
        is_in_doubt = inventory.is_thorough or inventory.carries_trained
        if is_in_doubt and self.norms_at_backward is None:
            self.norms_at_backward = inventory.launch_weight_norms(self.index)

    def has_only_accumulated(self) -> bool:
        """Whether the step has so far made gradients, and no update by any means."""
        inventory = self._inventory
        has_gradients = any(weight.grad is not None for weight in self.index.optimized)
        if self.called or not (self.checks.saw_backward and has_gradients):
            return False
        # To compare weights is to wait. It is needless where updates are known to pass the patch.
        may_bypass = inventory.has_been_bypassed or not inventory.updates
        return not (may_bypass and self._moved_since_backward())

    def written_outside_updates(self) -> bool:
        """Whether anything but a guarded update is known to have written to a trained weight."""
        if self._written_outside or self._writes is None:
            return self._written_outside
        return _compat.total_version(self.index.trainable) != self._writes

    def disown_later_writes(self) -> None:
        """What the loop has written since the update is no part of this step."""
        self._writes = _compat.total_version(self.index.trainable)

    # The update.

    @torch.compiler.disable(recursive=False)
    def update(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Closure | None
    ) -> Any:
        """Runs `step`, the optimizer's own, unless the attempt is bad by then.

        Under `torch.compile`, that and the closure are still compiled, and the checks are not.
        """
        if self.late:
            self.read_late_verdict()
        self.called.append(self.index.optimizer_positions.get(id(optimizer), 0))
        with ExitStack() as during_update:
            try:
                if closure is None:
                    self._begin_update(optimizer, during_update, self._check(optimizer, None, step))
                    result = self._step_with_room(optimizer, step)
                elif optimizers.is_predictable(optimizer):
                    checked = partial(self._closure, optimizer, closure, during_update, step)
                    result = step(closure=checked)
                else:
                    # It may change its state before it calls the closure, and call that many times.
                    self._begin_update(optimizer, during_update, on_trial=True)
                    during_update.callback(setattr, self.checks, "in_line_search", False)
                    result = step(closure=partial(self._line_search_closure, optimizer, closure))
            except _Veto as veto:
                self._end_update(completed=False, has_begun=self.checks.in_line_search)
                self.restore_buffers()
                return veto.loss
        self._end_update(completed=True)
        return result

    @torch.compiler.disable(recursive=False)
    def _step_with_room(self, optimizer: Optimizer, step: Closure) -> Any:
        """An update that runs out of memory beside its copy is made again without that."""
        try:
            return step()
        except (MemoryError, RuntimeError) as error:
            if not (_identity(optimizer) in self._trained and self.may_give_way(error)):
                raise
        self._trained[_identity(optimizer)].restore()
        self._trained.clear()
        self.copied_early = False
        self.irreversible = True
        return step()

    def may_give_way(self, error: BaseException) -> bool:
        """Whether the copies may be why `error` came. If so there is no room for them from now on.

        One of several ranks could not make its step again alone.
        """
        inventory = self._inventory
        has_copies = bool(self._trained or self.window.before.saved[1:])
        if not (has_copies and is_out_of_memory(error)) or inventory.several_ranks:
            return False
        is_new = not (inventory.low_memory and inventory.room.shortage)
        inventory.room.shortage = "a step has run out of memory"
        return is_new

    def start_over(self) -> None:
        """After `undo`, for calls that are to be made again with no copy of the trained entries."""
        self.reset_interrupted_step()
        self._inventory.do_without_copies()
        for weight in self.index.optimized:
            weight.grad = None
        self.window.before = Capture()  # which frees the memory for its successor
        self.window.before = self._inventory.capture_carried(self.index)
        self.copied_early = False
        self._update_starts = []
        self._begin_calls(None)

    @torch.compiler.disable
    def read_late_verdict(self) -> None:
        """Waits for it, if there is one. An update that the device has vetoed is offered again."""
        late, self.late = self.late, None
        if late is None:
            return
        if readings := late.read():
            self.checks.take_update_check(late.optimizer, late.unread, readings)
            return
        self.updated = self.irreversible = False
        self._inventory.moments.forget()
        if not late.gradients.intact:
            self.checks.add_bad(self.checks.bad_recorded_gradients())
            self._verdict = Verdict({}, "nonfinite", remark=_GRADIENTS_GONE)
        self.called.clear()
        with late.as_it_was():
            self.update(late.optimizer, late.step, None)

    @torch.compiler.disable(recursive=False)
    def _closure(
        self, optimizer: Optimizer, closure: Closure, during_update: ExitStack, step: Closure
    ) -> Any:
        loss = closure()
        # As late as can be, since the closure may itself read or set the learning rate.
        self._begin_update(optimizer, during_update, self._check(optimizer, loss, step))
        return loss

    @torch.compiler.disable(recursive=False)
    def _line_search_closure(self, optimizer: Optimizer, closure: Closure) -> Any:
        loss = closure()
        if self._inventory.is_thorough and not self.checks.in_line_search:
            self._written_outside |= bool(self.checks.weights_that_moved(self._norms))
        self._check(optimizer, loss)
        self.checks.in_line_search = True  # LBFGS goes on to try points that may be far off
        return loss

    @torch.compiler.disable
    def _check(self, optimizer: Optimizer, loss: object, step: Closure | None = None) -> bool:
        """Raises `_Veto` if the attempt is bad, and otherwise says whether the update is on trial.

        Args:
            step: Makes the update. Without it that has begun, so its verdict cannot be late.
        """
        checks = self.checks
        inventory = self._inventory
        foreseeable = (
            checks.losses_seen > 0
            and len(self.index.state.optimizers) == 1
            and optimizers.is_predictable(optimizer)
            and not optimizers.may_fail(optimizer)
        )
        # A state that is copied is read after the step, when whatever spoilt it can be undone.
        # So is one that hooks may write to within the update.
        is_doubted = inventory.doubts_updates or self.copied_early
        with_state = foreseeable and not (is_doubted or _compat.has_step_hooks(optimizer))
        unread = checks.launch_update_check(optimizer, with_state)
        self.losses_before_update = self.losses_before_update or checks.backward_losses
        limits, self._late_limits = self._late_limits, None
        if limits is not None and step and with_state:
            is_moderate = inventory.moments.largest < optimizers.HUGE_NORM
            is_usual = is_moderate and not (self.is_bad or self.written_outside_updates())
            if is_usual and LateUpdate.is_possible(optimizer, unread):
                self.late = LateUpdate(optimizer, unread, step, limits)
                self._update_is_safe = True
                return False
        checks.take_update_check(optimizer, unread, fused.read(unread.groups))
        self._update_is_safe = foreseeable and checks.largest_norm < optimizers.HUGE_NORM
        may_fail = not inventory.low_memory and (is_doubted or not self._update_is_safe)
        verdict = self._agree(on_trial=may_fail or bool(checks.new_infinities))
        # An update that is copied first may as well run: if it overflows, a diagnosis says why.
        if not (verdict.cause or verdict.on_trial):
            verdict = self._verdict = self._run.judge(verdict, can_undo=not inventory.low_memory)
        if verdict.cause:
            if self._first_vetoed is None:
                self._first_vetoed = self.called[-1]
            _compat.mark_stepped(optimizer)
            raise _Veto(loss)
        return verdict.on_trial

    @torch.compiler.disable
    def _begin_update(self, optimizer: Optimizer, during_update: ExitStack, on_trial: bool) -> None:
        inventory = self._inventory
        self._enter(StepPhase.UPDATING)
        inventory.before_write()
        if self.late:
            during_update.enter_context(_compat.skipping_if(optimizer, self.late.flag))
        if self._writes is None:  # the calls have gone on after an undo
            self.disown_later_writes()
        self._note_writes_outside()
        affordable = not inventory.low_memory or bool(self.checks.new_infinities)
        is_copied = bool(self._trained) and _identity(optimizer) in self._trained
        if not (is_copied or (on_trial and affordable and self._copy(optimizer))):
            self.irreversible = True
        if self._lr_scale != 1:
            on_host = self._lacks_room(optimizer)
            during_update.enter_context(
                lr_backoff.scaled_update(optimizer, self._lr_scale, on_host)
            )

    @torch.compiler.disable
    def _end_update(self, completed: bool, has_begun: bool = False) -> None:
        """One that `has_begun` has made its own writes, although it was stopped."""
        if completed or self.irreversible or self._trained:
            self._enter(StepPhase.UPDATED)
        if completed or has_begun:
            self._writes = _compat.total_version(self.index.trainable)
        if completed:
            self.updated = True
            if self._update_is_safe:
                self.checks.after_safe_update()
        if self._inventory.is_thorough:
            self._norms = self._inventory.read_weight_norms(self.index)

    def _note_writes_outside(self) -> None:
        """In a run's first steps it goes by values too, which show a write through `data`."""
        self._written_outside = self.written_outside_updates() or (
            self._inventory.is_thorough and bool(self.checks.weights_that_moved(self._norms))
        )

    def _copy(self, optimizer: Optimizer) -> bool:
        inventory = self._inventory
        try:
            place = inventory.place_for_trained(optimizer)
            copy = inventory.copy(partial(entries.trained, optimizer), place)
        except (MemoryError, RuntimeError) as error:
            inventory.room.shortage = f"the state could not be copied ({type(error).__name__})"
            return False
        self._trained[_identity(optimizer)] = copy
        return True

    def _lacks_room(self, optimizer: Optimizer) -> bool:
        """For the back-off's copies, which come on top of any other."""
        inventory = self._inventory
        weights = partial(optimizers.weights_of, optimizer)
        place = inventory.room.place_for(("back-off", id(optimizer)), inventory.updates, weights)
        return inventory.low_memory or place == "host"

    # The verdict.

    def check_so_far(self) -> bool:
        """Says whether the step is bad, and if so takes the bad values out of the buffers."""
        self.read_late_verdict()
        self.checks.read_so_far()
        if self.is_bad:
            self.window.before.restore()
        return self.is_bad

    @torch.compiler.disable
    def restore_buffers(self) -> None:
        """Call once a bad step's update is left out, since the rest of it may average them."""
        before = self.window.before
        before.of(e for e in before.entries if isinstance(e, entries.Buffers)).restore()

    def read_outcome(self) -> str:
        """Reads what the step has left. Returns any evidence against it besides `checks.bad`."""
        checks = self.checks
        loss_was_bad = "loss" in checks.bad
        if self._inventory.is_thorough or not self.called or self._update_starts:
            self._find_bypassed_updates()
            self._note_writes_outside()
        checks.after_step(self._written_outside)
        self.loss_came_late = "loss" in checks.bad and not loss_was_bad and bool(self.called)
        # A loss scale falls after an overflow, and the scaler has then left the update out.
        fallen = [before for before, after in checks.loss_scales if after < before]
        if fallen and not self.is_bad:
            self.updated = False
            if min(fallen) < loss_scale.MIN_USEFUL_SCALE:
                suspects = self._inventory.check.exact.check(self.index.gradients()).suspects
                checks.add_bad(self._inventory.checker.find_bad(suspects))
                return loss_scale.COLLAPSED
        return self.error.summary if self.error else ""

    def verdict(self, remark: str) -> Verdict:
        """The one on finiteness, with an all-reduce if one is needed. It keeps that of a veto."""
        checks = self.checks
        earlier = self._verdict
        if self._inventory.several_ranks and earlier and not (earlier.cause or earlier.on_trial):
            # The update was foreseen to be safe, which is not worth a second collective.
            self.unreported = checks.bad
            verdict = earlier
        else:
            verdict = self._agree(on_trial=False, bad=bool(remark))
        if verdict.cause == "nonfinite":
            verdict = verdict._replace(
                tensors=tuple(checks.bad.values()), remark=remark or verdict.remark
            )
        if self.error and self.error.diverged:
            verdict = verdict._replace(cause="collapse")
        positions = self._failed_optimizers() if verdict.cause else self.called
        if len(self.index.state.optimizers) == 1:
            return verdict
        # Failures are counted for each optimizer only where there are several.
        return verdict._replace(updaters=tuple(f"optimizer {p}" for p in sorted(set(positions))))

    def undo(self) -> bool:
        """Restores what was copied, and says whether the state is shown to be as it was."""
        for capture in (*reversed(self._trained.values()), self.window.before):
            capture.restore()
        self._written_outside = self.written_outside_updates()
        # With no copies at all, a write that may have changed nothing is taken for harmless.
        is_covered = self.copied_early or self._inventory.low_memory
        lost = self.irreversible or (self._written_outside and not is_covered)
        lost |= self._inventory.lacks_carried
        self.uncopied += self._inventory.steady.find_changed(by_value=True)
        if not lost and self.checks.weights_that_moved():
            lost = self._written_outside = True
        if not lost:
            self._writes = None
        return not (lost or self.uncopied)

    def drop_gradients(self) -> None:
        """Or NaN would live on in a loop that accumulates over several attempts."""
        if self.checks.losses_seen or self.called or self.error:
            for _, gradient in self.index.gradients():
                dtensor.local(gradient).detach().zero_()

    def reset_interrupted_step(self) -> None:
        """Undoes what a step would itself have undone by its end, had it not raised."""
        for weight, trained in zip(self.index.optimized, self._requires_grad, strict=True):
            if weight.requires_grad != trained:
                weight.requires_grad_(trained)
        for scaler in self.index.state.scalers:
            _compat.forget_unscaling(scaler)
        for attributes, kept in kept_attributes(self.window.before):
            attributes.restore_modes(kept)

    def _agree(self, on_trial: bool, bad: bool = False) -> Verdict:
        """The step so far, as all ranks have seen it. A vetoed step stays bad."""
        checks = self.checks
        earlier = self._verdict
        run = self._run
        is_bad = bad or self.is_bad
        if earlier and earlier.cause:
            # A rank may not add to what all have agreed on.
            return (
                earlier._replace(cause="nonfinite")
                if is_bad and not self._inventory.several_ranks
                else earlier
            )
        verdict = Verdict(checks.stats, "nonfinite" if is_bad else None, on_trial=on_trial)
        if self._inventory.room.shortage:
            verdict = verdict._replace(short_of_memory=True)
        if self._inventory.several_ranks:
            assert checks.weights is not None
            size = (
                run.state.monitor.size_of(weight_norms(self.index, checks.weights))
                if run.state.monitor.wants_weight_norms
                else 0.0
            )
            is_later = earlier is not None
            verdict = run.agree(verdict._replace(on_trial=on_trial or is_later, weight_norm=size))
        self._verdict = verdict
        return verdict

    def _failed_optimizers(self) -> set[int]:
        """The positions of those whose update has failed, as far as that can be told."""
        if self._first_vetoed is not None:
            return {self._first_vetoed}
        if self.error and self.called:
            return set(range(len(self.index.state.optimizers))) - set(self.called)
        return set(self.called)

    def _moved_since_backward(self) -> set[str]:
        """What the forward pass writes to the weights is no update."""
        launched = self.norms_at_backward
        return self.checks.weights_that_moved(fused.read([launched])[0] if launched else None)

    def _find_bypassed_updates(self) -> None:
        index = self.index
        idle = set(range(len(index.state.optimizers))) - set(self.called)
        moved = self._moved_since_backward() if idle else set()
        for position in idle:
            weights = optimizers.weights_of(index.state.optimizers[position])
            if any(w.requires_grad and index.name_of(w) in moved for w in weights):
                self.bypassed = self.updated = True
                if self._update_starts:
                    self._update_starts[position].scale_update(self._lr_scale)
        if self.bypassed and not index.state.scalers:
            self.checks.add_bad(self.checks.bad_recorded_gradients())


def kept_attributes(capture: Capture) -> list[tuple[PlainAttributes, Any]]:
    return [(entry, kept) for entry, kept in capture.saved if isinstance(entry, PlainAttributes)]


def _identity(optimizer: Optimizer) -> tuple[int, ...]:
    """Changes if the step gives the optimizer more weights, or a lazy module makes its own."""
    return id(optimizer), *(id(w) for w in optimizers.weights_of(optimizer) if not is_lazy(w))
