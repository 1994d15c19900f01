"""The user's hooks around `training_step` that can make a NaN, and the batch from before them."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from lastgood.core.batch import SMALL_BYTES
from lastgood.lightning import _compat
from lastgood.torch import _compat as torch_compat
from lastgood.torch import tree
from lastgood.torch.batch import TorchBatch

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

BATCH_START = ("on_train_batch_start",)
IN_STEP = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_NOT_THE_USERS = ("lightning", "pytorch_lightning", "lastgood")


def callbacks_with(trainer: "Trainer", hooks: tuple[str, ...]) -> list["Callback"]:
    return [callback for callback in _compat.callbacks(trainer) if overrides(callback, hooks)]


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
        or overrides(datamodule(trainer), _TRANSFER)
        or bool(callbacks_with(trainer, BATCH_START))
    )


def datamodule(trainer: "Trainer") -> object:
    return getattr(trainer, "datamodule", None)


class LoadedBatches:
    """Keeps each batch as its loader gave it. A large one is copied only if hooks write into it."""

    def __init__(self) -> None:
        self._hooks_write: bool | None = None
        self._kept: tuple[Any] | None = None
        self._copied = False
        self._tensors: list[Tensor] = []
        self._versions: list[int | None] = []

    def before_hooks(self, batch: object) -> None:
        try:
            self._tensors = [tensor for _, tensor in tree.leaves(batch, tree.is_tensor)]
            self._versions = torch_compat.versions(self._tensors)
            whole = TorchBatch([batch])
            self._copied = self._hooks_write is not False or whole.nbytes() <= SMALL_BYTES
            self._kept = ((whole.copy({}) if self._copied else whole.alias()).micro_batches[0],)
        except Exception:
            self._tensors = []
            self._kept = None  # a batch can be any object

    def after_hooks(self) -> tuple[Any] | None:
        """The batch that `before_hooks` was given, alone in a tuple. None if that is lost."""
        written = torch_compat.versions(self._tensors) != self._versions
        self._hooks_write = self._hooks_write or written
        kept = self._kept
        self._kept = None
        self._tensors = []
        return kept if self._copied or not written else None
