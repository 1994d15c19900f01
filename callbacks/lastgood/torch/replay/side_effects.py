"""Takes back what a function does to tensors that it has never been seen to write."""

from contextlib import ExitStack
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lastgood.torch import _compat
from lastgood.torch.capture.copies import TensorCopy
from lastgood.torch.replay.ops import OpCall, OpMode, tensors_in


class UndoSideEffects(OpMode):
    """A block whose writes to older tensors and to gradients are undone.

    It saves each of those when the block first meets it.

    Attributes:
        leaves: The tensors that gather gradients. Each has none when it is first met.
        modules: Those that have been called, in order.
    """

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[int, Tensor] = {}
        self.modules: dict[int, nn.Module] = {}
        self._new_storages: set[object] = set()
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self.leaves = {}
        self._undo.enter_context(register_module_forward_pre_hook(self._before_forward))
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._undo.close()

    def handle(self, call: OpCall) -> Any:
        for tensor in tensors_in(call.arguments()):
            self._note_leaf(tensor)
        written = call.written()
        for tensor in written:
            if _storage(tensor) not in self._new_storages:
                # The tensor may be a view that nothing else keeps alive.
                self._undo.callback(_restore, tensor, TensorCopy(tensor, "device"))
        result = call.run()
        if not (written or call.is_view):
            self._new_storages.update(map(_storage, tensors_in(result)))
        return result

    def _note_leaf(self, tensor: Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self.leaves:
            self.leaves[id(tensor)] = tensor
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None

    def _before_forward(self, module: nn.Module, args: object) -> None:
        self.modules.setdefault(id(module), module)


def _restore(tensor: Tensor, saved: TensorCopy) -> None:
    saved.restore() if tensor.grad_fn is None else tensor.data.copy_(saved.load())


def _storage(tensor: Tensor) -> object:
    try:
        return _compat.storage_key(tensor)
    except (NotImplementedError, RuntimeError):
        return id(tensor)  # a sparse one has none
