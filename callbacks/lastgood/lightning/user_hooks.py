"""The user's hooks around `training_step` that can make a NaN, and the batch from before them."""

from contextlib import suppress
from functools import cached_property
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
        i for i, callback in enumerate(_compat.callbacks(trainer)) if _overrides(callback, hooks)
    ]


def _overrides(owner: object, hooks: tuple[str, ...]) -> bool:
    methods = (getattr(owner, hook) for hook in hooks if hasattr(owner, hook))
    packages = (str(getattr(method, "__module__", "")).partition(".")[0] for method in methods)
    return any(package not in _NOT_THE_USERS for package in packages)


class Loaded(NamedTuple):
    """A micro-batch as its loader gave it, and the random state that the hooks then met."""

    batch: object
    rng_state: RngState


class _WatchedBatch(NamedTuple):
    """A batch while the hooks have it, with what shows whether they write into it."""

    loaded: Loaded
    is_copy: bool
    tensors: list[Tensor]
    versions: list[int | None]


class BatchSources:
    """Keeps what only a diagnosis needs of each batch: its samples, and itself before the hooks.

    A large batch is copied only if hooks write into it.
    """

    def __init__(self, trainer: "Trainer", internals: FitLoopInternals, patches: Patches) -> None:
        self._trainer = trainer
        self._internals = internals
        self._samples = SampleTracker(patches)
        self._hooks_write: bool | None = None  # None until they have had a batch
        self._draw: Draw | None = None
        self._kept: _WatchedBatch | None = None

    def follow_loader(self) -> None:
        """Call ahead of the loaders' start. A batch from several has no indices."""
        loaders = self._internals.loaders
        self._samples.follow(loaders[0] if len(loaders) == 1 else None)

    def before_hooks(self, batch: object) -> None:
        """Call as the first thing that happens to a training batch."""
        if self._internals.draws_own_batches:
            return
        self._draw = self._samples.latest(len(self._internals.prefetched))
        if not self._hooks_may_spoil:
            return
        with suppress(Exception):  # a batch can be any object
            tensors = [tensor for _, tensor in tree.leaves(batch, tree.is_tensor)]
            whole = TorchBatch([batch])
            copies = self._hooks_write is not False or whole.nbytes() <= SMALL_BYTES
            kept = (whole.copy({}) if copies else whole.alias()).micro_batches[0]
            loaded = Loaded(kept, rng.capture(self._trainer.strategy.root_device))
            self._kept = _WatchedBatch(loaded, copies, tensors, torch_compat.versions(tensors))

    def after_hooks(self) -> tuple[Draw | None, Loaded | None]:
        """What `before_hooks` has kept, as far as that is still there."""
        kept, self._kept = self._kept, None
        if kept is None:
            return self._draw, None
        written = torch_compat.versions(kept.tensors) != kept.versions
        self._hooks_write = self._hooks_write or written
        return self._draw, kept.loaded if kept.is_copy or not written else None

    @cached_property
    def _hooks_may_spoil(self) -> bool:
        """Whether anything between the loader and `training_step` could make a NaN or Inf."""
        trainer = self._trainer
        return (
            trainer.precision == "16-true"
            or _overrides(trainer.lightning_module, _TRANSFER + BATCH_START)
            or _overrides(_compat.datamodule(trainer), _TRANSFER)
            or bool(callbacks_with(trainer, BATCH_START))
        )
