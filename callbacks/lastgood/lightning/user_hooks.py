"""The user's hooks around `training_step` that can make a NaN, and the batch from before them."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from lastgood.core.batch import SMALL_BYTES, Draw
from lastgood.lightning import _compat
from lastgood.lightning._compat import FitLoopInternals
from lastgood.runtime.patching import Patches
from lastgood.torch import _compat as torch_compat
from lastgood.torch import rng, tree
from lastgood.torch.batch import TorchBatch
from lastgood.torch.rng import RngState
from lastgood.torch.samples import SampleTracker

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

BATCH_START = ("on_train_batch_start",)
IN_STEP = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_NOT_THE_USERS = ("lightning", "pytorch_lightning", "lastgood")


def callbacks_with(trainer: "Trainer", hooks: tuple[str, ...]) -> list[int]:
    """Their places in the Trainer's list, where a rerun may find stand-ins."""
    return [
        i for i, callback in enumerate(_compat.callbacks(trainer)) if overrides(callback, hooks)
    ]


def overrides(owner: object, hooks: tuple[str, ...]) -> bool:
    methods = (getattr(owner, hook) for hook in hooks if hasattr(owner, hook))
    packages = (str(getattr(method, "__module__", "")).partition(".")[0] for method in methods)
    return any(package not in _NOT_THE_USERS for package in packages)


def may_change_batches(trainer: "Trainer") -> bool:
    """Whether anything between the loader and `training_step` could make a NaN or Inf."""
    module = trainer.lightning_module
    return (
        trainer.precision == "16-true"
        or overrides(module, _TRANSFER + BATCH_START)
        or overrides(_compat.datamodule(trainer), _TRANSFER)
        or bool(callbacks_with(trainer, BATCH_START))
    )


class Loaded(NamedTuple):
    """A micro-batch as its loader gave it, and the random state that the hooks then met."""

    batch: object
    rng_state: RngState


class BatchSources:
    """Keeps what only a diagnosis needs of each batch: its samples, and itself before the hooks.

    A large batch is copied only if hooks write into it.
    """

    def __init__(self, trainer: "Trainer", internals: FitLoopInternals, patches: Patches) -> None:
        self._trainer = trainer
        self._internals = internals
        self._samples = SampleTracker(patches)
        self._hooks_may_change: bool | None = None
        self._hooks_write: bool | None = None
        self._draw: Draw | None = None
        self._loaded: Loaded | None = None
        self._copied = False
        self._tensors: list[Tensor] = []
        self._versions: list[int | None] = []

    def follow_loader(self) -> None:
        """Call ahead of the loaders' start. A batch from several has no indices."""
        loaders = self._internals.loaders
        self._samples.follow(loaders[0] if len(loaders) == 1 else None)

    def before_hooks(self, batch: object) -> None:
        """Call as the first thing that happens to a training batch."""
        internals = self._internals
        if internals.draws_own_batches:
            return
        self._draw = self._samples.latest(len(internals.prefetched))
        if self._hooks_may_change is None:
            self._hooks_may_change = may_change_batches(self._trainer)
        if not self._hooks_may_change:
            return
        try:
            self._tensors = [tensor for _, tensor in tree.leaves(batch, tree.is_tensor)]
            self._versions = torch_compat.versions(self._tensors)
            whole = TorchBatch([batch])
            self._copied = self._hooks_write is not False or whole.nbytes() <= SMALL_BYTES
            kept = (whole.copy({}) if self._copied else whole.alias()).micro_batches[0]
            self._loaded = Loaded(kept, rng.capture(self._trainer.strategy.root_device))
        except Exception:
            self._tensors = []  # a batch can be any object

    def after_hooks(self) -> tuple[Draw | None, Loaded | None]:
        """What `before_hooks` has kept, as far as that is still there."""
        loaded, self._loaded = self._loaded, None
        if loaded:
            written = torch_compat.versions(self._tensors) != self._versions
            self._hooks_write = self._hooks_write or written
            self._tensors = []
            loaded = loaded if self._copied or not written else None
        return self._draw, loaded
