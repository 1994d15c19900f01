"""What the coordinator needs of a framework."""

from pathlib import Path
from typing import Any, Protocol

from lastgood.run.rules import Suspect
from lastgood.run.shelf import Shelf
from lastgood.run.trend import Norm


class Backend(Protocol):
    """A framework's live training state."""

    def survey(self) -> list[tuple[str, tuple[int, ...]]]:
        """Takes stock of a state that is new or has changed shape: each tensor's name and shape."""

    def suspects(self) -> list[Suspect]:
        """The tensors that may be corrupt."""

    def measure(self) -> list[Norm]:
        """The norms of the weights that are trained."""

    def size(self) -> int:
        """The bytes that a snapshot takes."""

    def snapshot(self, shelf: Shelf | None) -> Any:
        """A copy off the accelerator: on `shelf`, or else in memory."""

    def restore(self, snapshot: Any) -> None:
        """Brings a copy back, and leaves it fit to be brought back again."""

    def recall(self, entry: Path) -> dict[str, Any]:
        """Like `restore`, from a checkpoint. Returns the `Coordinator.dump()` in it."""

    def write(self, folder: Path) -> str:
        """Saves the state with `Coordinator.dump()`, and names the file that a resume opens."""

    def resume_line(self, root: Path) -> str:
        """The code that resumes the run."""
