"""Takes back what a function does to tensors that it has never been seen to write."""

from contextlib import ExitStack
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lastgood.torch import _compat
from lastgood.torch._compat import OpOverload, TorchDispatchMode
from lastgood.torch.capture.copies import TensorCopy


class UndoSideEffects(TorchDispatchMode):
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

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in _tensors((args, kwargs)):
            self._note_leaf(tensor)
        written = _tensors(_compat.written_by(op, args, kwargs))
        for tensor in written:
            if _storage(tensor) not in self._new_storages:
                # The tensor may be a view that nothing else keeps alive.
                self._undo.callback(_restore, tensor, TensorCopy(tensor, "device"))
        result = op(*args, **kwargs)
        if not (written or _compat.is_view(op)):
            self._new_storages.update(map(_storage, _tensors(result)))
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


def _tensors(values: object) -> list[Tensor]:
    return [value for value in _compat.flatten_arguments(values)[0] if isinstance(value, Tensor)]


def _storage(tensor: Tensor) -> object:
    try:
        return _compat.storage_key(tensor)
    except (NotImplementedError, RuntimeError):
        return id(tensor)  # a sparse one has none
