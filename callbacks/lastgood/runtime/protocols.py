"""What a front end and a `Run` give each other."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lastgood.core.batch import Batch
from lastgood.core.stats import WeightNorm
from lastgood.detection.finite import Suspect
from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.report.resume import Framework
from lastgood.storage.schema import StoredGuard


class PreparedSave(NamedTuple):
    """A checkpoint that is ready to be written.

    Attributes:
        entry: The name of the file that a resume opens.
        write: Puts the files in a folder.
        background: It holds a copy of the state, so training can go on while it is written.
        owner: If all processes write, the rank that writes each file. Otherwise rank 0 does.
        suspects: What holds NaN in it, outside of the backend's state.
    """

    entry: str
    write: Callable[[Path], None]
    background: bool = False
    owner: Callable[[str], int] | None = None
    suspects: Sequence[Suspect] = ()


class TrialSave(NamedTuple):
    """A checkpoint that is written only to be read back.

    Attributes:
        read_back: Loads its entry as a resume does, but into no live object, and compares. It is
            called on every rank, and raises `CannotResume` with what to change.
    """

    save: PreparedSave
    read_back: Callable[[Path], None]


class StateBackend(Protocol):
    """The live training state. Each framework has one implementation."""

    def shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        """Each tensor's name and shape. It is asked for whenever the snapshots start afresh."""

    def suspects(self) -> list[Suspect]:
        """Host copies of the tensors that hold NaN or Inf.

        It may first tell the checker of infinities that it can see to be kept on purpose.
        """

    def weight_norms(self) -> list[WeightNorm]:
        """The norms of the weights that are trained."""

    def rate(self) -> float | None:
        """The greatest learning rate, if that can be seen."""

    def defect(self) -> str | None:
        """What is finite in the optimizer's state, and yet cannot be right."""

    def nbytes(self) -> int:
        """The bytes that a snapshot takes."""

    def snapshot(self, file: SnapshotFile | None) -> Any:
        """A copy off the accelerator: in `file`, or else in memory."""

    def restore(self, snapshot: Any) -> None:
        """Brings a copy back, and leaves it fit to be brought back again."""

    def release(self) -> None:
        """Frees what it keeps for a run, such as the one copy of the frozen weights."""


class StepProbe(Protocol):
    """Runs the last step again as far as its loss, and changes nothing.

    Attributes:
        loss: What the step itself gave on this rank.
    """

    @property
    def loss(self) -> float: ...

    @property
    def batch(self) -> Batch: ...

    def loss_of(self, snapshot: Any, share: float = 0.0) -> float:
        """With a snapshot's trained weights, moved that share of the way to the live ones.

        All else, such as a target network, is as it is.
        """

    def slope_at(self, snapshot: Any, share: float) -> float | None:
        """The derivative of `loss_of` in `share` by the step's own gradients, if it can be had."""

    def blend(self, mean: Any, share: float) -> Any:
        """`mean`, moved that share of the way to the trained weights. For None, a copy of those."""

    def loss_with(self, mean: Any) -> float:
        """With the trained weights that `blend` has given."""

    def keep(self) -> Batch:
        """A copy of the step's batch, for a later step's `loss_on`."""

    def loss_on(self, batch: Any) -> float:
        """On another batch, with the weights that the step has left."""


# Gives the last step's probe, or None if that step cannot be probed.
GetProbe = Callable[[], StepProbe | None]


# Gives spoilt buffers and the like earlier values, from the backend's snapshot if it has no newer
# ones. It says what it has done, and leaves the trained weights and their moments alone.
Mend = Callable[[Any], str]


class CheckpointIO(Protocol):
    """A checkpoint format. Each front end has one implementation."""

    framework: Framework

    def prepare_save(
        self, guard_state: StoredGuard, background: bool, snapshot: Any
    ) -> PreparedSave:
        """The live state and `guard_state`. With `background`, a copy of them if that can be.

        That copy may share the unchanged tensors of `snapshot`, which is the backend's or None.
        """

    def prepare_trial(self, guard_state: StoredGuard, abridged: bool) -> TrialSave:
        """A periodic save. With `abridged`, it may leave out the values of large tensors."""

    def load_for_rollback(self, entry: Path) -> StoredGuard:
        """Loads what a snapshot would hold, and returns the guard's state in the checkpoint."""
