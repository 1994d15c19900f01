"""The objects that make up a run's state, and the names of their tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor, nn, optim
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lastgood.torch import _compat, dtensor
from lastgood.torch.checks.exact import NamedTensor, tensors_in

# Their state is flat. Their update is proportional to the rate, and finite on moderate values.
STOCK = frozenset(
    [
        optim.SGD,
        optim.Adam,
        optim.AdamW,
        optim.Adamax,
        optim.NAdam,
        optim.RAdam,
        optim.Adagrad,
        optim.Adadelta,
        optim.RMSprop,
        optim.SparseAdam,
    ]
)


@dataclass(frozen=True)
class TrainingState:
    """What a framework hands over.

    Attributes:
        modules: By the prefix of their tensors' names.
        hand_stepped: The schedulers that the user's own code steps.
        shadows: Averages of the weights that live outside `modules`, as (owner, attribute).
        wrappers: The modules as the step calls them, within DDP.
    """

    modules: dict[str, nn.Module]
    optimizers: Sequence[Optimizer]
    schedulers: Sequence[Any] = ()
    hand_stepped: Sequence[Any] = ()
    scalers: Sequence[Any] = ()
    shadows: Sequence[tuple[Any, str]] = ()
    wrappers: Sequence[nn.Module] = ()


class TensorIndex:
    """One walk over the parts. Buffers and optimizer state are looked up afresh on each use."""

    def __init__(self, parts: TrainingState) -> None:
        self.parts = parts
        self.metrics: list[nn.Module] = []
        self.buffered: list[tuple[str, nn.Module]] = []
        self.optimized = [p for optimizer in parts.optimizers for p in weights_of(optimizer)]
        self._weights: dict[int, NamedTensor] = {}
        self._resharded: list[Any] = []
        self._members: list[dict[str, Any]] = []
        self._buffers: list[dict[str, Any]] = []
        for prefix, root in parts.modules.items():
            for path, module in root.named_modules(prefix=prefix):
                self._add(f"{path}." if path else "", module)
        self.loose = [p for p in self.optimized if id(p) not in self._weights]
        for index, weight in enumerate(self.loose):
            self._weights[id(weight)] = f"optimizer.params.{index}", weight
        own = set(map(id, self.optimized))
        self.unoptimized = [w for _, w in self.weights() if id(w) not in own]
        self._filled = [buffers for buffers in self._buffers if buffers]
        self._lazy = any(map(is_lazy, [*self._all_weights(), *self.buffer_values()]))
        self._mark = self._marks(parts)

    def refreshed(self, parts: TrainingState) -> "TensorIndex":
        """This one if no module or weight has come or gone, which is far quicker to see."""
        for module in self._resharded:
            module.reshard()
        if self._lazy or self._marks(parts) != self._mark:
            return TensorIndex(parts)
        self.parts = parts
        return self

    def weights(self) -> list[NamedTensor]:
        return [named for named in self._weights.values() if not is_lazy(named[1])]

    def trained(self) -> list[NamedTensor]:
        named = (self._weights[id(weight)] for weight in self.optimized if weight.requires_grad)
        return [entry for entry in named if not is_lazy(entry[1])]

    def buffer_values(self) -> list[Any]:
        return [buffer for buffers in self._filled for buffer in buffers.values()]

    def moments(self) -> list[Any]:
        found: list[Any] = []
        for optimizer in self.parts.optimizers:
            if type(optimizer) in STOCK:
                found += [value for state in optimizer.state.values() for value in state.values()]
            else:
                found += [tensor for _, tensor in tensors_in(list(optimizer.state.values()))]
        return found

    def buffers(self) -> Iterator[NamedTensor]:
        for prefix, module in self.buffered:
            for key, buffer in _compat.own_buffers(module).items():
                if buffer is not None and not is_lazy(buffer):
                    yield prefix + key, buffer

    def gradients(self, optimizers: Sequence[Optimizer]) -> Iterator[NamedTensor]:
        for optimizer in optimizers:
            for weight in weights_of(optimizer):
                if weight.grad is not None:
                    yield f"{self._name(weight)}.grad", weight.grad

    def state(self) -> Iterator[NamedTensor]:
        yield from self.weights()
        yield from self.buffers()
        for optimizer in self.parts.optimizers:
            for weight, state in optimizer.state.items():
                yield from tensors_in(state, self._name(weight))

    @property
    def sharded(self) -> bool:
        return any(dtensor.is_sharded(weight) for _, weight in self._weights.values())

    def outline(self) -> tuple[Any, ...]:
        """Changes when the state gains or loses a piece, so that older snapshots no longer fit."""
        parts = self.parts
        return (
            [id(weight) for _, weight in self.weights()],
            [(id(o), [len(g["params"]) for g in o.param_groups]) for o in parts.optimizers],
            [id(scheduler) for scheduler in parts.schedulers],
        )

    def _add(self, prefix: str, module: nn.Module) -> None:
        # After a forward pass with no backward one, FSDP2 leaves gathered copies in their place.
        if hasattr(type(module), "reshard") and hasattr(type(module), "unshard"):
            self._resharded.append(module)
            self._resharded[-1].reshard()
        self._members += [_compat.own_parameters(module), _compat.own_modules(module)]
        self._buffers.append(_compat.own_buffers(module))
        for key, weight in _compat.own_parameters(module).items():
            if weight is not None and id(weight) not in self._weights:
                self._weights[id(weight)] = prefix + key, weight
        if _compat.own_buffers(module):
            self.buffered.append((prefix, module))
        if _compat.metric_states(module) is not None:
            self.metrics.append(module)

    def _all_weights(self) -> list[Tensor]:
        return [weight for _, weight in self._weights.values()]

    def _marks(self, parts: TrainingState) -> list[int]:
        owners = *parts.modules.values(), *parts.optimizers, *parts.schedulers
        groups = [g["params"] for optimizer in parts.optimizers for g in optimizer.param_groups]
        members = chain(owners, *groups, *[members.values() for members in self._members])
        return [*map(id, members), *map(len, groups), *map(len, self._buffers)]

    def _name(self, weight: Any) -> str:
        return self._weights.get(id(weight), ("optimizer",))[0]


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
