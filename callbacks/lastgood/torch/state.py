"""The objects that make up a run's state, and the names of their tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from operator import attrgetter, methodcaller
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lastgood.runtime.capture import Entry
from lastgood.torch import _compat, dtensor, tree
from lastgood.torch.capture.attributes import Namespace, PlainAttributes
from lastgood.torch.capture.copies import CopyTarget
from lastgood.torch.optimizers import inner_optimizers, is_predictable, weights_of
from lastgood.torch.tree import NamedTensor

T = TypeVar("T")

SMALL_FROZEN = 16 * 2**20  # bytes of frozen weights that are worth a read and a copy at each step


class Stateful(Protocol):
    """Anything with a state dict. A library's scheduler need not be an `LRScheduler`."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any], /) -> object: ...


@dataclass(frozen=True)
class TrainingState:
    """The objects that a front end hands over.

    Attributes:
        modules: By the prefix of their tensors' names.
        hand_stepped: The schedulers that the user's own code steps.
        ema: Averages of the weights that live outside `modules`, as (owner, attribute).
        wrappers: The modules as the step calls them, within DDP.
        extra: Other objects and dicts whose tensors a step may change, by name.
        helpers: Callbacks and the like, which may keep averages of the weights or their scores.
        rewound: Each makes one more entry for a snapshot, which is restored behind the others.
        rewinds_schedule: Whether a rollback takes the schedulers and the rates back too.
    """

    modules: Mapping[str, nn.Module]
    optimizers: Sequence[Optimizer]
    schedulers: Sequence[Stateful] = ()
    hand_stepped: Sequence[Stateful] = ()
    scalers: Sequence[GradScaler] = ()
    ema: Sequence[tuple[object, str]] = ()
    wrappers: Sequence[nn.Module] = ()
    extra: Mapping[str, object] = field(default_factory=dict)
    helpers: Sequence[object] = ()
    rewound: Sequence[Callable[[CopyTarget], Entry]] = ()
    rewinds_schedule: bool = True


class TensorIndex:
    """The tensors of a `TrainingState` and their names, from one walk over its modules.

    Buffers and optimizer state are looked up afresh on each use, since a step may replace them.

    Attributes:
        optimized: The weights of all optimizers.
        unoptimized: The modules' other weights.
        base: Those of them that are too large to be read at every step.
        beside_base: The rest of them, and the optimized weights that are frozen and small.
        loose: The optimized weights that are in no module.
        buffered: The modules that have buffers, each with the prefix of its names.
        metrics: The torchmetrics modules.
        trainable: The optimized weights that require a gradient.
        optimizer_positions: By id. An inner optimizer has the position of the one around it.
    """

    def __init__(self, state: TrainingState) -> None:
        self.state = state
        self.metrics: list[nn.Module] = []
        self.buffered: list[tuple[str, nn.Module]] = []
        self.optimized = [w for optimizer in state.optimizers for w in weights_of(optimizer)]
        self._weights: dict[int, NamedTensor] = {}
        self._fsdp_modules: list[Any] = []
        self._namespaces = [_namespace(name, value) for name, value in state.extra.items()]
        self._member_dicts: list[Mapping[str, object]] = []
        self._buffer_dicts: list[dict[str, Tensor | None]] = []
        for prefix, root in state.modules.items():
            for path, module in root.named_modules(prefix=prefix):
                self._add_module(f"{path}." if path else "", module)
        self.loose = [weight for weight in self.optimized if id(weight) not in self._weights]
        for position, weight in enumerate(self.loose):
            self._weights[id(weight)] = f"optimizer.params.{position}", weight
        optimized_ids = set(map(id, self.optimized))
        self.unoptimized = [w for _, w in self.weights() if id(w) not in optimized_ids]
        self._filled_buffer_dicts = [buffers for buffers in self._buffer_dicts if buffers]
        all_weights = [weight for _, weight in self._weights.values()]
        all_buffers = [buffer for buffer in self.buffer_values() if buffer is not None]
        self._has_lazy = any(map(is_lazy, all_weights + all_buffers))
        self._members = self._member_ids(state)

        self.plain_attributes = PlainAttributes(self._namespaces)
        self.trainable = [weight for _, weight in self.trained_weights()]
        self.trained_nbytes = sum(map(nbytes, self.trainable))
        self.beside_base = smallest_within(self.unoptimized, SMALL_FROZEN + self.trained_nbytes)
        small = set(map(id, self.beside_base))
        self.base = [weight for weight in self.unoptimized if id(weight) not in small]
        frozen = [weight for weight in self.optimized if not weight.requires_grad]
        self.beside_base += smallest_within(frozen, SMALL_FROZEN)
        self._frozen_for: tuple[list[bool], bool] | None = None
        self._all_optimizers = list(state.optimizers)
        self.optimizer_positions = {id(o): position for position, o in enumerate(state.optimizers)}
        for position, optimizer in enumerate(state.optimizers):
            for inner in inner_optimizers(optimizer):
                if id(inner) not in self.optimizer_positions and inner.state is not optimizer.state:
                    self._all_optimizers.append(inner)
                self.optimizer_positions.setdefault(id(inner), position)

    def refreshed(self, state: TrainingState) -> "TensorIndex":
        """This index if no module or weight has come or gone, and otherwise a new one."""
        for module in self._fsdp_modules:
            module.reshard()
        if self._has_lazy or self._member_ids(state) != self._members:
            return TensorIndex(state)
        self.state = state
        return self

    def weights(self) -> list[NamedTensor]:
        return [(name, weight) for name, weight in self._weights.values() if not is_lazy(weight)]

    def trained_weights(self) -> list[NamedTensor]:
        named = (self._weights[id(weight)] for weight in self.optimized if weight.requires_grad)
        return [(name, weight) for name, weight in named if not is_lazy(weight)]

    def buffers(self) -> Iterator[NamedTensor]:
        for prefix, module in self.buffered:
            for key, buffer in _compat.own_buffers(module).items():
                if buffer is not None and not is_lazy(buffer):
                    yield prefix + key, buffer

    def untrained(self) -> Iterator[NamedTensor]:
        """The buffers, and the weights that no update changes."""
        trained = set(map(id, self.trainable))
        yield from self.buffers()
        yield from (named for named in self.weights() if id(named[1]) not in trained)

    def frozen_weights(self, low_memory: bool) -> tuple[list[Tensor], list[NamedTensor]]:
        """Those that are copied in any run, such as an average or a codebook, and the rest.

        The lists are kept until a weight is frozen or thawed, so leave them as they are.
        """
        trains = [*map(attrgetter("requires_grad"), self.optimized)]
        if self._frozen_for != (trains, low_memory):
            self._frozen_for = trains, low_memory
            frozen = self.unoptimized + [w for w in self.optimized if not w.requires_grad]
            trained = 0 if low_memory else sum(map(nbytes, compress(self.optimized, trains)))
            small = smallest_within(frozen, SMALL_FROZEN + trained)
            chosen = set(map(id, small))
            self._frozen = small, [(self.name_of(w), w) for w in frozen if id(w) not in chosen]
        return self._frozen

    def gradients(self, optimizers: Sequence[Optimizer] | None = None) -> Iterator[NamedTensor]:
        """Those of some optimizers, or by default of all."""
        for optimizer in self.state.optimizers if optimizers is None else optimizers:
            for weight in weights_of(optimizer):
                if weight.grad is not None:
                    yield f"{self.name_of(weight)}.grad", weight.grad

    def all_tensors(self) -> Iterator[NamedTensor]:
        """The weights, the buffers and the optimizers' state."""
        yield from self.weights()
        yield from self.buffers()
        for optimizer in self._all_optimizers:
            for weight, state in optimizer.state.items():
                yield from tree.named_tensors(state, self.name_of(weight))

    def buffer_values(self) -> list[Tensor | None]:
        """The buffers without their names, which is quicker."""
        return [*_values_in(self._filled_buffer_dicts)]

    def optimizer_state_values(self) -> list[object]:
        """The optimizers' state without its names. Some values may not be tensors."""
        found: list[object] = []
        for optimizer in self._all_optimizers:
            states = optimizer.state.values()
            if is_predictable(optimizer):
                found += _values_in(states)
            else:
                found += [tensor for _, tensor in tree.leaves(list(states), tree.is_tensor)]
        return found

    @property
    def is_sharded(self) -> bool:
        return any(dtensor.is_sharded(weight) for _, weight in self._weights.values())

    def outline(self) -> tuple[object, ...]:
        """Changes when the state gains or loses a piece, so that older snapshots no longer fit."""
        state = self.state
        return (
            [id(weight) for _, weight in self.weights()],
            [(id(o), [len(g["params"]) for g in o.param_groups]) for o in state.optimizers],
            [id(scheduler) for scheduler in state.schedulers],
        )

    def _add_module(self, prefix: str, module: nn.Module) -> None:
        # After a forward pass with no backward one, FSDP2 leaves gathered copies in their place.
        if hasattr(type(module), "reshard") and hasattr(type(module), "unshard"):
            self._fsdp_modules.append(module)
            self._fsdp_modules[-1].reshard()
        self._member_dicts += [_compat.own_parameters(module), _compat.own_modules(module)]
        self._buffer_dicts.append(_compat.own_buffers(module))
        for key, weight in _compat.own_parameters(module).items():
            if weight is not None and id(weight) not in self._weights:
                self._weights[id(weight)] = prefix + key, weight
        if _compat.own_buffers(module):
            self.buffered.append((prefix, module))
        if _compat.metric_states(module) is not None:
            self.metrics.append(module)
        else:
            self._namespaces.append(Namespace(prefix, vars(module), "module"))

    def _member_ids(self, state: TrainingState) -> list[int]:
        """Differs if a member has come or gone, and is far quicker to take than a new index."""
        owners = (*state.modules.values(), *state.optimizers, *state.schedulers)
        groups = [g["params"] for optimizer in state.optimizers for g in optimizer.param_groups]
        members = chain(owners, *groups, _values_in(self._member_dicts))
        return [*map(id, members), *map(len, groups), *map(len, self._buffer_dicts)]

    def name_of(self, weight: Tensor) -> str:
        known = self._weights.get(id(weight))
        return known[0] if known else "optimizer"


def smallest_within(weights: Sequence[Tensor], budget: int) -> list[Tensor]:
    """As many of the weights as fit in `budget` bytes."""
    chosen = []
    for weight in sorted(weights, key=nbytes):
        budget -= nbytes(weight)
        if budget < 0:
            break
        chosen.append(weight)
    return chosen


def nbytes(weight: Tensor) -> int:
    return 0 if is_lazy(weight) else dtensor.local(weight).numel() * weight.element_size()


def _values_in(mappings: Iterable[Mapping[str, T]]) -> Iterator[T]:
    """Their values, with no Python work for each."""
    return chain.from_iterable(map(methodcaller("values"), mappings))


def _namespace(name: str, value: object) -> Namespace:
    if isinstance(value, dict):
        return Namespace(f"{name}.", value, "dict")
    return Namespace(f"{name}.", vars(value), "object")
