"""The copies that undo a step, and the snapshots that undo many."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from operator import attrgetter
from typing import Protocol

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lastgood.torch import _compat, dtensor
from lastgood.torch.optimizers import inner_optimizers, weights_of
from lastgood.torch.state import Stateful, TensorIndex, nbytes, smallest_within
from lastgood.torch.undo import copies
from lastgood.torch.undo.attributes import is_spoilt
from lastgood.torch.undo.copies import CopyTarget
from lastgood.torch.undo.frozen import SavedFrozen
from lastgood.torch.undo.metrics import SavedMetrics
from lastgood.torch.undo.snapshot_memory import SnapshotMemory

_ALWAYS_COPIED = 16 * 2**20  # bytes of unoptimized weights that are worth a copy in any run


class SavedState(Protocol):
    """A copy of some part of the state. It can be restored more than once."""

    def restore(self) -> None: ...


class SavedGroup:
    """Several copies, which are restored in order."""

    def __init__(self, *members: SavedState) -> None:
        self.members = members

    def restore(self) -> None:
        for member in self.members:
            member.restore()


class SavedWeights:
    """Weights, which are restored in place."""

    def __init__(self, weights: Iterable[Tensor], target: CopyTarget) -> None:
        self._saved = copies.save_all([w for w in weights if not is_lazy(w)], target)

    def restore(self) -> None:
        for saved in self._saved:
            saved.restore()

    def repair(self, names: Mapping[int, str]) -> list[str]:
        """Puts back only those that are spoilt now, and names them. `names` goes by their ids."""
        found = []
        for saved in self._saved:
            now = saved.tensor()
            if now is None or id(now) not in names:
                continue
            if is_spoilt([dtensor.local(now).detach()], [saved.load()]):
                saved.restore()
                found.append(names[id(now)])
        return found

    def values(self) -> Iterator[Tensor]:
        return (saved.load() for saved in self._saved)


class SavedBuffers:
    """The own buffers of modules, each given with the prefix of its names."""

    def __init__(self, modules: Sequence[tuple[str, nn.Module]], target: CopyTarget) -> None:
        self._modules = modules
        found = [
            (module, key, buffer)
            for _, module in modules
            for key, buffer in _compat.own_buffers(module).items()
            if buffer is None or not is_lazy(buffer)
        ]
        saved = iter(copies.save_all([b for _, _, b in found if b is not None], target))
        self._saved = [(m, key, None if b is None else next(saved)) for m, key, b in found]

    def restore(self) -> None:
        for module, key, saved in self._saved:
            buffers = _compat.own_buffers(module)
            now = buffers.get(key)
            if now is not None and not _compat.is_persistent(module, key):
                # A cache that has grown, such as a rotary table: the module remembers its new size.
                resized = saved is None or saved.shape != now.shape
                if resized and not now.isnan().any():
                    continue
            buffers[key] = None if saved is None else saved.restore()

    def repair(self, ignores: Callable[[str], bool]) -> list[str]:
        """Puts back only the buffers that are spoilt now, and names them."""
        prefixes = {id(module): prefix for prefix, module in self._modules}
        names = []
        for module, key, saved in self._saved:
            buffers = _compat.own_buffers(module)
            name = prefixes[id(module)] + key
            now = buffers.get(key)
            if saved is None or now is None or ignores(name):
                continue
            if is_spoilt([dtensor.local(now)], [saved.load()]):
                buffers[key] = saved.restore()
                names.append(name)
        return names


class SavedAttributes:
    """Attributes of any objects, given as (owner, name)."""

    def __init__(self, attributes: Iterable[tuple[object, str]], target: CopyTarget) -> None:
        self._saved = [
            (owner, name, copies.save(getattr(owner, name), target)) for owner, name in attributes
        ]

    def restore(self) -> None:
        for owner, name, saved in self._saved:
            setattr(owner, name, copies.restore(saved))


class SavedGroupOptions:
    """The learning rate, and whatever else optimizers keep in their parameter groups."""

    def __init__(
        self, optimizers: Iterable[Optimizer], target: CopyTarget, with_rates: bool = True
    ) -> None:
        self._saved = []
        left_out = ("params",) if with_rates else ("params", "lr")
        for optimizer in optimizers:
            options = [{k: g[k] for k in g if k not in left_out} for g in optimizer.param_groups]
            self._saved.append((optimizer, copies.save(options, target)))

    def restore(self) -> None:
        for optimizer, saved in self._saved:
            for group, options in zip(optimizer.param_groups, saved, strict=False):
                group.update(copies.restore(options))


class SavedOptimizerState:
    """An optimizer's moments and counters."""

    def __init__(self, optimizer: Optimizer, target: CopyTarget) -> None:
        self._optimizer = optimizer
        self._saved = copies.save(dict(optimizer.state), target)

    def restore(self) -> None:
        self._optimizer.state.clear()
        self._optimizer.state.update(copies.restore(self._saved))


class SavedStateDict:
    """The state dict of a scheduler, or of anything else that has one."""

    def __init__(self, owner: Stateful, target: CopyTarget) -> None:
        self._owner = owner
        self._saved = copies.save(owner.state_dict(), target)

    def restore(self) -> None:
        self._owner.load_state_dict(copies.restore(self._saved))


class StateSnapshot(SavedGroup):
    """All that a rollback rewinds. A probe can take the trained weights alone."""

    def __init__(self, trained: list[Tensor], target: CopyTarget, *rest: SavedState) -> None:
        super().__init__(SavedWeights(trained, target), *rest)
        self.trained_weights = trained
        self.memory = target if isinstance(target, SnapshotMemory) else None

    def restore_trained(self) -> None:
        self.members[0].restore()


def before_update(optimizer: Optimizer, target: CopyTarget = "device") -> SavedState:
    """All that one optimizer's step changes."""
    owners = [optimizer, *inner_optimizers(optimizer)]
    return SavedGroup(
        SavedWeights(weights_of(optimizer), target),
        *(SavedOptimizerState(owner, target) for owner in owners),
        SavedGroupOptions(owners, target),
    )


def before_forward(
    index: TensorIndex,
    all_frozen: bool = False,
    low_memory: bool = False,
    plain_attributes: bool = True,
) -> SavedState:
    """All that a step may change outside of the optimizers, as far as that is cheap to copy."""
    weights = [*index.unoptimized, *filterfalse(attrgetter("requires_grad"), index.optimized)]
    if weights and not all_frozen:
        # Enough for an average of the weights or a codebook, but not for a large frozen base.
        trained = (weight for weight in index.optimized if weight.requires_grad)
        budget = _ALWAYS_COPIED + (0 if low_memory else sum(map(nbytes, trained)))
        weights = smallest_within(weights, budget)
    members: list[SavedState] = [index.plain_attributes.save()] if plain_attributes else []
    if weights or index.buffered or index.metrics or index.state.scalers or index.state.ema:
        members += [_model_state(index, weights, "device"), SavedMetrics(index.metrics)]
    return SavedGroup(*members)


def snapshot(index: TensorIndex, target: CopyTarget, frozen: SavedFrozen) -> StateSnapshot:
    state = index.state
    schedulers = state.schedulers if state.rewinds_schedule else ()
    optimizers = [own for o in state.optimizers for own in (o, *inner_optimizers(o))]
    trained = {id(weight): weight for _, weight in index.trained_weights()}
    elsewhere = trained.keys() | frozen.weight_ids
    return StateSnapshot(
        list(trained.values()),
        target,
        frozen,
        _model_state(index, [w for _, w in index.weights() if id(w) not in elsewhere], target),
        *(SavedOptimizerState(optimizer, target) for optimizer in optimizers),
        *(SavedStateDict(scheduler, target) for scheduler in schedulers),
        SavedGroupOptions(optimizers, target, with_rates=state.rewinds_schedule),
    )


def _model_state(index: TensorIndex, weights: list[Tensor], target: CopyTarget) -> SavedState:
    """`weights`, and all buffers, loss scalers and averages of the weights."""
    attributes: list[tuple[object, str]] = [
        (scaler, name) for scaler in index.state.scalers for name in _compat.SCALER_STATE
    ]
    modules = list(index.buffered)
    for owner, name in index.state.ema:
        average = getattr(owner, name)
        if isinstance(average, nn.Module):
            weights = [*weights, *average.parameters()]
            modules += [(f"{path}.", m) for path, m in average.named_modules(prefix=name)]
        else:
            attributes.append((owner, name))
    return SavedGroup(
        SavedWeights(weights, target),
        SavedBuffers(modules, target),
        SavedAttributes(attributes, target),
    )
