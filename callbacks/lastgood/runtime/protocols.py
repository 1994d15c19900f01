"""What the coordinator needs of a framework."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lastgood.detection.finite import Suspect
from lastgood.detection.monitor import WeightNorm
from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.report.resume import Framework


class PreparedSave(NamedTuple):
    """A checkpoint that is ready to be written.

    Attributes:
        entry: The name of the file that a resume opens.
        write: Puts the files in a folder.
        detached: It holds a copy of the state, so training can go on meanwhile.
        owner: If all processes write, the rank that writes each file. Otherwise rank 0 does.
    """

    entry: str
    write: Callable[[Path], None]
    detached: bool = False
    owner: Callable[[str], int] | None = None


class Backend(Protocol):
    """A framework's live training state."""

    framework: Framework

    def survey(self) -> list[tuple[str, tuple[int, ...]]]:
        """Takes stock of a state that is new or has changed shape: each tensor's name and shape."""

    def suspects(self) -> list[Suspect]:
        """The tensors that may be corrupt."""

    def measure(self) -> list[WeightNorm]:
        """The norms of the weights that are trained."""

    def size(self) -> int:
        """The bytes that a snapshot takes."""

    def snapshot(self, shelf: SnapshotFile | None) -> Any:
        """A copy off the accelerator: on `shelf`, or else in memory."""

    def restore(self, snapshot: Any) -> None:
        """Brings a copy back, and leaves it fit to be brought back again."""

    def recall(self, entry: Path) -> dict[str, Any]:
        """Like `restore`, from a checkpoint. Returns the `Controller.dump()` in it."""

    def draft(self, detach: bool) -> PreparedSave:
        """The state and `Controller.dump()`: a copy of them if `detach`, and if that can be."""
