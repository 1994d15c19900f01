"""`RunContext`: what all the parts of one run work on."""

from typing import NamedTuple

from lastgood.core.incident import BadTensor
from lastgood.core.options import GuardOptions
from lastgood.runtime import state_dict
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.incident_log import IncidentLog
from lastgood.runtime.protocols import CheckpointIO, StateBackend
from lastgood.runtime.run_directory import RunDirectory
from lastgood.runtime.run_state import RunState
from lastgood.storage.schema import StoredGuard


class RunContext(NamedTuple):
    """What a front end has given a run, and where that run keeps and records what it knows."""

    options: GuardOptions
    comm: Communicator
    backend: StateBackend
    checkpoint_io: CheckpointIO
    state: RunState
    directory: RunDirectory
    journal: IncidentLog


class RunPart:
    """Does one of a run's jobs. Any other part that it needs is an argument of its own."""

    def __init__(self, context: RunContext) -> None:
        self._options = context.options
        self._comm = context.comm
        self._backend = context.backend
        self._checkpoint_io = context.checkpoint_io
        self._run = context.state
        self._directory = context.directory
        self._journal = context.journal

    def _find_bad(self) -> tuple[BadTensor, ...]:
        """The tensors of this rank's live state that are not finite."""
        return self._run.checker.find_bad(self._backend.suspects())

    def _guard_state(self) -> StoredGuard:
        return state_dict.dump(self._run, self._directory.run_name, self._options.ignore)
