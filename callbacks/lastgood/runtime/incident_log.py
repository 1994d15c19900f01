"""Makes each incident known: in the log, in the journal, and to `on_incident`."""

import logging
import time
from collections.abc import Callable
from typing import BinaryIO, Literal

from lastgood.core.incident import BadTensor, Incident
from lastgood.core.options import OnIncident
from lastgood.report import text
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.run_directory import RunDirectory
from lastgood.runtime.run_state import RunState
from lastgood.storage import journal, layout

_MAX_BATCHES = 20  # failing batches kept for a run, besides those of halts
_MAX_UNJOURNALED = 1000  # incidents that wait for a journal which cannot be written

log = logging.getLogger("lastgood")


class IncidentLog:
    """Records a run's incidents and failing batches. Only rank 0 journals.

    Attributes:
        last_refusal: The attempt count at the last refused save.
    """

    def __init__(
        self,
        run: RunState,
        directory: RunDirectory,
        comm: Communicator,
        on_incident: OnIncident | None,
    ) -> None:
        self.last_refusal: int | None = None
        self._run = run
        self._directory = directory
        self._comm = comm
        self._on_incident = on_incident
        self._unjournaled: list[Incident] = []

    def record(self, incident: Incident) -> None:
        self._run.counts[incident.action] += 1
        level = logging.WARNING if incident.action in ("skip", "rollback") else logging.ERROR
        # Any one rank may be refused a save. Everything else happens to all alike.
        if self._comm.is_rank_zero or incident.action == "refuse_save":
            log.log(level, text.line(incident))
        if self._comm.is_rank_zero and self._directory.run:
            self._unjournaled = [*self._unjournaled[-_MAX_UNJOURNALED:], incident]
            self.flush()

    def flush(self) -> None:
        """Writes the incidents that the journal still lacks."""
        folder = self._directory.run
        try:
            if folder and self._unjournaled:
                journal.append(folder, self._unjournaled)
                self._unjournaled = []
        except OSError as error:
            log.error("Could not write to the journal in %s: %s", folder, error)

    def notify(self, incident: Incident) -> None:
        if self._on_incident and self._comm.is_rank_zero:
            self._on_incident(incident)

    def record_refusal(self, bad: tuple[BadTensor, ...], target: str) -> None:
        """Records that `target` was not saved, and calls `on_incident`."""
        self.last_refusal = self._run.step
        self._directory.borrow_run()
        self._record_between_attempts("refuse_save", bad, f"{target} would have been corrupt")

    def record_skip(self, bad: tuple[BadTensor, ...], reason: str) -> None:
        """Records a skip that was no attempt of the guard's, and calls `on_incident`."""
        self._record_between_attempts("skip", bad, reason)

    def _record_between_attempts(
        self, action: Literal["skip", "refuse_save"], bad: tuple[BadTensor, ...], reason: str
    ) -> None:
        incident = Incident(
            max(self._run.step - 1, 0),
            action,
            tensors=bad,
            reason=reason,
            lr_scale=self._run.escalation.lr_scale,
            time=time.time(),
        )
        self.record(incident)
        self.notify(incident)

    def save_batch(self, step: int, write: Callable[[BinaryIO], None], always: bool) -> str | None:
        """Writes this rank's failing batch, and returns its path if it did."""
        folder = self._directory.run
        if folder is None:
            return None
        name = layout.failed_batch(step, self._comm.rank if self._comm.world_size > 1 else None)
        try:
            kept = [] if always else list(filter(layout.FAILED_BATCH.fullmatch, folder.entries()))
            if len(kept) >= _MAX_BATCHES:
                return None
            with folder.writing(name) as file:
                write(file)
        except Exception as error:
            log.warning("Could not save the batch of step %d: %r", step, error)
            return None
        return str(folder / name)
