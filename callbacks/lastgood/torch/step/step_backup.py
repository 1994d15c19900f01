"""The copies that undo one step, and the check that they did."""

from collections.abc import Callable
from enum import IntEnum, auto
from operator import attrgetter

from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lastgood.torch import _compat
from lastgood.torch.checks.weight_watch import WeightWatch
from lastgood.torch.optimizers import weights_of
from lastgood.torch.state import TensorIndex
from lastgood.torch.undo import repair, saved_state
from lastgood.torch.undo.attributes import SavedPlainAttributes
from lastgood.torch.undo.saved_state import SavedGroup, SavedState


class CopyPolicy(IntEnum):
    """When the weights and the optimizers' state are copied, from the cheapest to the safest."""

    NEVER = auto()
    IF_RISKY = auto()  # ahead of an update that may fail
    ALWAYS = auto()  # ahead of every update
    BEFORE_FORWARD = auto()  # when the step begins, since they may change outside of an update
    EVERYTHING = auto()  # the same, with all frozen weights too


class StepBackup:
    """Copies what one step may change. Make it before the step's first forward pass.

    Args:
        before_write: Lets a snapshot that is under way finish, ahead of an update.

    Attributes:
        before_forward: The buffers, the plain attributes, and other small state.
        irreversible: An update has begun with no copy to go back to.
        copy_error: Why a copy that was needed could not be made.
    """

    def __init__(
        self, index: TensorIndex, policy: CopyPolicy, before_write: Callable[[], None]
    ) -> None:
        self.policy = policy
        self.irreversible = False
        self.copy_error: str | None = None
        self.weights = WeightWatch(index)
        self.before_forward = saved_state.before_forward(
            index,
            all_frozen=policy is CopyPolicy.EVERYTHING,
            low_memory=policy is CopyPolicy.NEVER,
        )
        self._index = index
        self._before_write = before_write
        self._undone = False  # after that, a replay writes to the weights and restores them
        self._trained = [*map(attrgetter("requires_grad"), index.optimized)]
        self._optimizer_copies: list[SavedState] = []
        self._copied: set[tuple[int, ...]] = set()
        self.copies_early = policy >= CopyPolicy.BEFORE_FORWARD and all(
            [self._copy(optimizer) for optimizer in index.state.optimizers]
        )

    def also_undo(self, earlier: SavedState) -> None:
        """Adds a copy from before the step began, for an undo to go back to."""
        self.before_forward = SavedGroup(self.before_forward, earlier)

    def before_update(self, optimizer: Optimizer, needs_copy: bool) -> None:
        self._before_write()
        self.weights.before_update()
        if self._copied and _identity(optimizer) in self._copied:
            return
        if not (needs_copy and self.policy is not CopyPolicy.NEVER and self._copy(optimizer)):
            self.irreversible = True

    def after_update(self) -> None:
        self.weights.after_update()

    def undo(self) -> bool:
        """Restores what was copied, and says whether the weights are shown to be as they were."""
        SavedGroup(*reversed(self._optimizer_copies), self.before_forward).restore()
        # With no copies at all, a write that may have changed nothing is taken for harmless.
        uncopied_write = self.weights.written_outside_updates() and not (
            self.copies_early or self.policy is CopyPolicy.NEVER or self._undone
        )
        self._undone = not (self.irreversible or uncopied_write or self.weights.moved())
        return self._undone

    def reset_interrupted_step(self) -> None:
        """Undoes what a step would itself have undone by its end, had it not raised."""
        for weight, trained in zip(self._index.optimized, self._trained, strict=True):
            if weight.requires_grad != trained:
                weight.requires_grad_(trained)
        for scaler in self._index.state.scalers:
            _compat.forget_unscaling(scaler)
        for attributes in self.plain_attributes():
            attributes.restore_modes()

    def plain_attributes(self) -> list[SavedPlainAttributes]:
        parts = repair.parts_of(self.before_forward)
        return [part for part in parts if isinstance(part, SavedPlainAttributes)]

    def _copy(self, optimizer: Optimizer) -> bool:
        try:
            self._optimizer_copies.append(saved_state.before_update(optimizer))
        except (MemoryError, RuntimeError) as error:
            self.copy_error = type(error).__name__
            return False
        self._copied.add(_identity(optimizer))
        return True


def _identity(optimizer: Optimizer) -> tuple[int, ...]:
    """Changes if the step gives the optimizer more weights, or a lazy module makes its own."""
    return id(optimizer), *(id(weight) for weight in weights_of(optimizer) if not is_lazy(weight))
