"""One call of an ATen operation, as the dispatch modes see it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lastgood.torch import _compat
from lastgood.torch._compat import OpOverload, TorchDispatchMode


@dataclass
class OpCall:
    """An operation and its arguments."""

    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return _compat.op_name(self.op)

    @property
    def is_view(self) -> bool:
        return _compat.is_view(self.op)

    def arguments(self) -> list[Any]:
        """All of them, taken out of their lists."""
        return _compat.flatten_arguments((self.args, self.kwargs))[0]

    def with_arguments(self, arguments: Iterable[Any]) -> "OpCall":
        structure = _compat.flatten_arguments((self.args, self.kwargs))[1]
        return OpCall(self.op, *_compat.unflatten_arguments(list(arguments), structure))

    def written(self) -> list[Tensor]:
        """The tensors that it changes in place."""
        return tensors_in(_compat.written_by(self.op, self.args, self.kwargs))

    def spare(self) -> "OpCall":
        """The same call, on copies of those tensors as they are now."""
        written = self.written()
        if not written:
            return self
        return self.with_arguments(a.clone() if among(a, written) else a for a in self.arguments())

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)


class OpMode(TorchDispatchMode):
    """A dispatch mode that gives each operation to `handle`."""

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.handle(OpCall(op, args, kwargs or {}))

    def handle(self, call: OpCall) -> Any:
        return call.run()


def tensors_in(values: object) -> list[Tensor]:
    return [value for value in _compat.flatten_arguments(values)[0] if isinstance(value, Tensor)]


def among(value: object, tensors: Iterable[Tensor]) -> bool:
    return any(value is tensor for tensor in tensors)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
