"""The PyTorch side of a run, which the Lightning callback and the plain guard both drive."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor
from lastgood.core.options import GuardOptions
from lastgood.detection.finite import Suspect
from lastgood.detection.monitor import WeightNorm
from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.report.resume import Framework
from lastgood.runtime.controller import Controller
from lastgood.runtime.patching import Patches
from lastgood.runtime.protocols import PreparedSave
from lastgood.storage.folder import Folder
from lastgood.torch import backward, distributed, dtensor
from lastgood.torch.batch import TorchBatch
from lastgood.torch.checkpoint import files, sharded
from lastgood.torch.checks import fused
from lastgood.torch.checks.fused import FusedCheck
from lastgood.torch.checks.optimizer_state import OptimizerStateCheck
from lastgood.torch.checks.step_checks import StepChecks, state_sizes
from lastgood.torch.replay.runner import ReplayScript, replay_of
from lastgood.torch.state import TensorIndex, TrainingState
from lastgood.torch.step.attempt import Attempt, Copying
from lastgood.torch.undo import copies, saved_state
from lastgood.torch.undo.pinned import PinnedMemory
from lastgood.torch.undo.schedulers import SchedulerHold

_IDLE = 100  # attempts with a loss but no update, after which something must be wrong
_MORE: dict[Copying, Copying] = {"if it may fail": "always", "always": "everything"}

log = logging.getLogger("lastgood")


class Engine:
    """Opens and concludes attempts, and is the coordinator's backend.

    A subclass says what the parts are, and how they are saved and resumed.
    """

    framework: Framework = "torch"

    def __init__(self, root: Folder | None, settings: GuardOptions) -> None:
        self.run = Controller(root, settings, self, distributed.current())
        self.attempt: Attempt | None = None
        self.schedules = SchedulerHold()
        self.signals = self.run.signals
        self._sweep = FusedCheck(self.run.rules)
        self._inventory: TensorIndex | None = None
        self._surveyed: TensorIndex | None = None
        self.patches = Patches()
        self._patched: list[Optimizer] = []
        self._outline: tuple[Any, ...] = ()
        self._foresight = OptimizerStateCheck()
        self._copying: Copying = "never" if settings.low_memory else "if it may fail"
        self._idle = 0
        self._overdue: tuple[BadTensor, ...] = ()
        self._said: set[str] = set()

    def parts(self) -> TrainingState:
        raise NotImplementedError

    def recall(self, entry: Path) -> dict[str, Any]:
        raise NotImplementedError

    def draft(self, detach: bool) -> PreparedSave:
        raise NotImplementedError

    def inventory(self) -> TensorIndex:
        known, parts = self._inventory, self.parts()
        self._inventory = known.refreshed(parts) if known else TensorIndex(parts)
        return self._inventory

    def start(self) -> None:
        if distributed.current().size != self.run.team.size:
            raise RuntimeError(
                "The guard was made before torch.distributed was initialized, so its processes "
                "would not agree on which steps to reject. Make it after init_process_group."
            )
        self.run.start()

    def stop(self) -> None:
        self.patches.remove()
        self._patched = []
        self.attempt = self._inventory = self._surveyed = None
        backward.stop(self.on_backward)

    def guard_optimizers(self, parts: TrainingState) -> None:
        for optimizer in parts.optimizers:
            if not any(optimizer is known for known in self._patched):
                self._patched.append(optimizer)
                self.patches.wrap(optimizer, "step", partial(self._step, optimizer))

    def begin(self) -> Attempt:
        self.attempt, run, inventory = None, self.run, self.inventory()
        if run.before_step() or inventory is not self._surveyed:
            self.guard_optimizers(inventory.parts)
            self._sweep.forget()
            if inventory.outline() != self._outline:
                self._foresight.forget()
                run.rebase()
            self._surveyed = inventory
        self.schedules.hold(inventory.parts)
        weigh = run.past.trend.ends_block
        findings = StepChecks(inventory, self._sweep, run.rules, self._foresight, weigh)
        findings.bad.update((bad.name, bad) for bad in self._overdue)
        self.attempt = Attempt(inventory, findings, run, self._copying)
        return self.attempt

    def conclude(self, window: TorchBatch, script: ReplayScript | str) -> bool:
        """Reports the open attempt to the ladder, and says whether it was healthy.

        `script` is the way to run it again, or the reason why there is none.
        """
        attempt, self.attempt = self.attempt, None
        assert attempt is not None
        verdict = attempt.judge()
        self._overdue = attempt.overdue
        if attempt.copy_error:
            self.warn_once(
                f"Could not copy the state ahead of an update ({attempt.copy_error}). If such an "
                "update fails, the run goes back to the newest snapshot."
            )
        # An optimizer that steps twice in an attempt can be vetoed after it has changed the state.
        if len(attempt.offered) > 1 and self._copying == "if it may fail":
            self._copying = "always"
        if verdict is None:
            norms = attempt.findings.norms
            self._count_idle(attempt)
            self.run.passed(window, attempt.sizes, None if norms is None else lambda: norms)
            return True
        self._foresight.forget()
        self.schedules.restore()
        replay = replay_of(attempt, window, script, self.run)
        if not self.run.failed(verdict, window, replay):
            self._copying = _MORE.get(self._copying, self._copying)
        self._sweep.forget()
        self.schedules.hold(attempt.inventory.parts)
        return False

    def abandon(self) -> bool:
        """Takes back an attempt that an exception cut short. False if that cannot be done."""
        attempt, self.attempt = self.attempt, None
        if attempt is None:
            return True
        self.schedules.restore()
        return attempt.undo()

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.run.warn(message)

    def file_draft(self, entry: str, checkpoint: dict[str, Any], detach: bool) -> PreparedSave:
        """For a state that every process holds whole, and that rank 0 writes."""

        def copied() -> bool:
            nonlocal checkpoint
            try:
                checkpoint = copies.detached(checkpoint)
            except Exception as error:
                self.warn_once(f"Saves block training, since the state cannot be copied: {error!r}")
                return False
            return True

        def write(folder: Path) -> None:
            self._note_refused(files.write(checkpoint, folder / entry))

        return PreparedSave(entry, write, detach and self.run.team.lead(copied))

    def sharded_draft(
        self, entry: str, parts: dict[str, Any], rest: dict[str, Any]
    ) -> PreparedSave:
        def write(folder: Path) -> None:
            self._note_refused(sharded.write(parts, rest, folder / entry, self.run.team))

        return PreparedSave(entry, write, owner=sharded.owner)

    def on_backward(self, losses: list[Tensor], run: Callable[[], None]) -> None:
        """A listener for `backward.listen`."""
        run()
        if self.attempt:
            for loss in losses:
                self.attempt.findings.add_loss(loss, backward=True)
            self.attempt.findings.read_gradients()

    def survey(self) -> list[tuple[str, tuple[int, ...]]]:
        inventory = self.inventory()
        self._outline = inventory.outline()
        return [(name, tuple(tensor.shape)) for name, tensor in inventory.state()]

    def suspects(self) -> list[Suspect]:
        inventory = self.inventory()
        # The sweep's plans hold only for the inventory that they were made from.
        if inventory is self._surveyed:
            results = fused.read(state_sizes(self._sweep, inventory))
            if all(result.finite for result in results):
                return []
        return self._sweep.scan(inventory.state()).suspects

    def measure(self) -> list[WeightNorm]:
        weights, norms = self._sweep.weigh(self.inventory().trained())
        return fused.as_norms(weights, fused.read([norms])[0])

    def size(self) -> int:
        return sum(dtensor.local(t).numel() * t.element_size() for _, t in self.inventory().state())

    def snapshot(self, shelf: SnapshotFile | None) -> saved_state.SavedState:
        pinned = PinnedMemory()
        snapshot = saved_state.snapshot(self.inventory(), shelf or pinned)
        pinned.wait()
        return snapshot

    def restore(self, snapshot: saved_state.SavedState) -> None:
        snapshot.restore()

    @torch.compiler.disable(recursive=False)
    def _step(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Any = None, **kwargs: Any
    ) -> Any:
        if self.attempt is None:
            return step(**kwargs) if closure is None else step(closure=closure, **kwargs)
        return self.attempt.step(optimizer, partial(step, **kwargs), closure)

    def _note_refused(self, refused: list[str]) -> None:
        if refused:
            self.warn_once(
                f"Checkpoints hold {', '.join(sorted(refused))}, which weights_only=True refuses. "
                "To resume, allow that with torch.serialization.add_safe_globals."
            )

    def _count_idle(self, attempt: Attempt) -> None:
        if attempt.updated:
            self.schedules.updated()
        self._idle = self._idle + 1 if attempt.findings.saw_loss and not attempt.offered else 0
        if self._idle == _IDLE:
            log.warning(
                "No guarded optimizer has stepped in %d attempts. If another optimizer or a "
                "GradScaler is at work, lastgood must be given it too.",
                _IDLE,
            )
