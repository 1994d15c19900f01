"""Makes each incident known: in the log, in the journal, and to `on_incident`."""

import io
import logging
import secrets
import time
from collections.abc import Callable
from typing import BinaryIO

from lastgood.core.errors import cause_of_failure
from lastgood.core.incident import Action, BadTensor, Incident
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
        self.start()

    def start(self) -> None:
        """Call at each start or resume, so that a reader can tell which incidents are repeats."""
        self._start_token = secrets.token_hex(4)

    def record(self, incident: Incident) -> None:
        self._run.counts[incident.action] += 1
        level = logging.ERROR if incident.action in ("halt", "refuse_save") else logging.WARNING
        # Any one rank may be refused a save. Everything else happens to all alike.
        if self._comm.is_rank_zero or incident.action == "refuse_save":
            log.log(level, text.line(incident), extra={"action": incident.action})
        if self._comm.is_rank_zero and self._directory.run:
            if not self._directory.io.stalled:
                del self._unjournaled[:-_MAX_UNJOURNALED]
            self._unjournaled.append(incident)
            self.flush()

    def flush(self, wait: bool = False) -> None:
        """Writes the incidents that the journal still lacks. `wait` sits out an outage."""
        if wait:
            self._directory.io.wait()
            self._write()
        elif self._unjournaled:
            self._directory.io.run(self._write)

    def _write(self) -> None:
        folder = self._directory.run
        try:
            # More may be recorded while a write is stalled.
            while folder and self._unjournaled:
                incidents = self._unjournaled[:]
                journal.append(folder, incidents, self._start_token)
                del self._unjournaled[: len(incidents)]
        except OSError as error:
            log.error("Could not write to the journal in %s: %s", folder, error)

    def notify(self, incident: Incident) -> None:
        if self._on_incident and self._comm.is_rank_zero:
            self._on_incident(incident)

    def record_refusal(self, bad: tuple[BadTensor, ...], target: str) -> None:
        """Records that `target` was not saved, and calls `on_incident`."""
        self.last_refusal = self._run.step
        self._directory.borrow_run()
        self._record_between_attempts(
            "refuse_save", "nonfinite", bad, f"{target} would have been corrupt"
        )

    def record_skip(self, bad: tuple[BadTensor, ...], reason: str) -> None:
        """Records a skip that was no attempt of the guard's, and calls `on_incident`."""
        self._record_between_attempts("skip", "nonfinite", bad, reason)

    def record_warning(self, reason: str) -> None:
        """Records finite trouble that was left alone, and calls `on_incident`."""
        self._record_between_attempts("warn", "spike", (), reason)

    def record_trace(self, reason: str) -> None:
        """Records what a rerun has changed for good, and calls `on_incident`."""
        self._record_between_attempts("warn", "rerun", (), reason)

    def _record_between_attempts(
        self, action: Action, cause: str, bad: tuple[BadTensor, ...], reason: str
    ) -> None:
        if action != "refuse_save":
            self._directory.create_run()
        incident = Incident(
            max(self._run.step - 1, 0),
            action,
            cause=cause,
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
        private = folder / layout.PRIVATE
        wanted: list[bool] = []
        errors: list[Exception] = []

        def fail(error: Exception) -> None:
            errors.append(error)
            log.warning("Could not save the batch of step %d: %s", step, cause_of_failure(error))

        def count() -> None:
            kept = sum(bool(layout.FAILED_BATCH.fullmatch(name)) for name in private.entries())
            wanted.append(always or kept < _MAX_BATCHES)

        def store() -> None:
            if private.size(layout.GIT_IGNORE) is None:
                private.write(layout.GIT_IGNORE, b"*\n")
            private.write(name, content.getvalue())

        # The listing shows whether the storage answers, where a large batch is just slow to write.
        self._directory.io.run(count, fail)
        if not any(wanted):
            return None
        content = io.BytesIO()
        try:
            write(content)
        except Exception as error:
            fail(error)
        started = not errors and self._directory.io.run(store, fail)
        return (private / name).address if started and not errors else None
