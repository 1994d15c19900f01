"""`Gate`: decides whether a save of the user's may be made, in every front end."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lastgood.core.errors import CorruptState, FolderInUse
from lastgood.core.incident import BadTensor
from lastgood.detection.finite import Suspect, merge_ranks
from lastgood.report import text
from lastgood.runtime.context import RunContext, RunPart
from lastgood.runtime.run_state import RunStatus
from lastgood.runtime.signals import SignalHandler
from lastgood.storage.schema import PassedSave

_BARRIER_TIMEOUT_S = 30.0

log = logging.getLogger("lastgood")


class Gate(RunPart):
    """Refuses a corrupt save and journals that. A copy, in a pickled trainer, still does."""

    def __init__(self, context: RunContext, signals: SignalHandler) -> None:
        super().__init__(context)
        self._signals: SignalHandler | None = signals  # None in a copy, which has no live state

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_comm", "_run", "_directory", "_journal")
        return {name: vars(self)[name] for name in kept} | {"_signals": None}

    def all_ranks_come(self) -> bool:
        """For a save of shards: whether the other ranks come to make it too."""
        barrier = f"save-{self._directory.run_name}-{self._run.step}"
        return self._comm.barrier(barrier, _BARRIER_TIMEOUT_S)

    def allows(
        self,
        suspects: Iterable[Suspect],
        target: str,
        together: bool = False,
        raises: bool = False,
        otherwise_bad: Callable[[], tuple[BadTensor, ...]] = tuple,
    ) -> bool:
        """Whether a save with these tensors in it is sound.

        Args:
            together: All ranks are making this save.
            raises: A refusal is an error. In a run, that would end what a rollback can still save.
            otherwise_bad: Gives other grounds to refuse a save whose tensors are sound.

        Raises:
            FolderInUse: This run has lost its folder, and would write over its successor's files.
        """
        directory = self._directory
        checker = self._run.checker
        signals = self._signals
        if signals and signals.cut_short:
            log.error("Refused to save %s: a repeated signal left the state half made.", target)
            return False
        if directory.is_lost() if together else directory.has_lost_lease():
            raise FolderInUse(directory.root, "another run, which has taken this one for dead")
        suspects = list(suspects)
        bad = checker.find_bad_in_save(suspects)
        if bad and signals and self._run.status is RunStatus.RUNNING:
            self._backend.suspects()  # which takes note of a mask that is newer than the last step
            bad = checker.find_bad_in_save(suspects)
        if together:
            bad = merge_ranks(self._comm.all_gather(bad))
        bad = bad or otherwise_bad()
        if bad:
            self._journal.record_refusal(bad, target)
        if bad and raises:
            raise CorruptState(f"Refused to save {target}. Not finite: {text.tensors(bad)}.")
        return not bad

    def note_passed(self, save: Path | PassedSave) -> None:
        """Makes a save of the user's a resume point. Call it between two steps.

        Args:
            save: A trainer's checkpoint that has the guard's state in it, or for a loop's own save
                the digest of the state and the guard's notes.
        """
        if self._signals and self._run.status is RunStatus.RUNNING:
            self._run.saved_step = self._run.step
            self._directory.record_passed(self._run.step, save)
