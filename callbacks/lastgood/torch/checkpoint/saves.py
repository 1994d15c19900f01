"""Turns a checkpoint's content into the `PreparedSave` that a `CheckpointIO` returns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lastgood.runtime.distributed import Communicator, WarnOnce
from lastgood.runtime.protocols import PreparedSave
from lastgood.torch import _compat
from lastgood.torch.checkpoint import files, sharded
from lastgood.torch.checkpoint.host_copy import HostCopy
from lastgood.torch.inventory import StateSnapshot


class SavePreparer:
    """Prepares saves as one file or as a folder of shards. `entry` is the name of either.

    Args:
        unused: The keys of a checkpoint whose objects a resume does not load.
    """

    def __init__(self, comm: Communicator, unused: Sequence[str] = ()) -> None:
        self._unused = unused
        self._comm = comm
        self._warn_once = WarnOnce(comm)

    def as_file(
        self, entry: str, checkpoint: object, background: bool, snapshot: StateSnapshot | None
    ) -> PreparedSave:
        """For a state that every rank holds whole, and that rank 0 writes."""

        def copy_to_host() -> bool:
            nonlocal checkpoint
            try:
                checkpoint = HostCopy(checkpoint, snapshot.memory if snapshot else None)
            except Exception as error:
                self._warn_once(
                    f"Saves block training, since the state cannot be copied: {error!r}"
                )
                return False
            return True

        def write(folder: Path) -> None:
            content = checkpoint.get() if isinstance(checkpoint, HostCopy) else checkpoint
            self._warn_of(files.write(content, folder / entry), content)

        return PreparedSave(entry, write, background and self._comm.on_rank_zero(copy_to_host))

    def as_shards(self, entry: str, shards: dict[str, Any], rest: object) -> PreparedSave:
        def write(folder: Path) -> None:
            self._warn_of(sharded.write(shards, rest, folder / entry, self._comm), rest)

        return PreparedSave(entry, write, owner=_compat.dcp_writer_rank)

    def _warn_of(self, unsafe_classes: list[str], checkpoint: object) -> None:
        if unsafe_classes and isinstance(checkpoint, dict):
            _, harmless = files.to_bytes([checkpoint.get(key) for key in self._unused])
            unsafe_classes = [name for name in unsafe_classes if name not in harmless]
        if unsafe_classes:
            self._warn_once(
                f"Checkpoints now hold {', '.join(sorted(unsafe_classes))}, which a resume "
                "refuses. To resume, allow that with torch.serialization.add_safe_globals."
            )
