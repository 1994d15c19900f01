"""Takes back what a function does to tensors and modules that nobody has listed in advance."""

from contextlib import ExitStack
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lastgood.torch import _compat
from lastgood.torch._compat import OpOverload, TorchDispatchMode, WeakIdKeyDictionary
from lastgood.torch.replay.isolation import SavedInstanceDict
from lastgood.torch.undo.copies import SavedTensor
from lastgood.torch.undo.saved_state import SavedOptimizerState


class UndoSideEffects(TorchDispatchMode):
    """A block whose writes to older tensors, gradients and modules' attributes are undone.

    It saves each of those when the block first meets it.

    Attributes:
        leaves: The tensors that gather gradients. Each has none when it is first met.
        modules: Those that have been called, in order.
    """

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[int, Tensor] = {}
        self.modules: dict[int, nn.Module] = {}
        self._new_storages = WeakIdKeyDictionary()
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self.leaves = {}
        self._saved: set[int] = set()
        self._undo.enter_context(register_module_forward_pre_hook(self._before_forward))
        self._undo.enter_context(register_optimizer_step_pre_hook(self._before_update))
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._undo.close()

    def save_module(self, module: nn.Module) -> None:
        """With all that is inside it, which a caller may change without calling it."""
        for inner in module.modules():
            if id(inner) not in self._saved:
                self._saved.add(id(inner))
                self._undo.callback(SavedInstanceDict(inner).restore)
                for weight in inner.parameters(recurse=False):
                    self._note_leaf(weight)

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
                self._undo.callback(_restore, tensor, SavedTensor(tensor, "device"))
        result = op(*args, **kwargs)
        if not (written or _compat.is_view(op)):
            self._new_storages.update(dict.fromkeys(map(_storage, _tensors(result))))
        return result

    def _note_leaf(self, tensor: Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self.leaves:
            self.leaves[id(tensor)] = tensor
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None

    def _before_forward(self, module: nn.Module, args: object) -> None:
        self.modules.setdefault(id(module), module)
        if id(module) not in self._saved:
            self.save_module(module)

    def _before_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._undo.callback(SavedOptimizerState(optimizer, "device").restore)


def _restore(tensor: Tensor, saved: SavedTensor) -> None:
    saved.restore() if tensor.grad_fn is None else tensor.data.copy_(saved.load())


def _tensors(values: object) -> list[Tensor]:
    return [value for value in _compat.flatten_arguments(values)[0] if isinstance(value, Tensor)]


def _storage(tensor: Tensor) -> object:
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return tensor  # a sparse one has none
