"""The copies that undo a step, and the snapshots that undo many."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lastgood.torch import _compat, dtensor
from lastgood.torch.optimizers import weights_of
from lastgood.torch.state import Stateful, TensorIndex
from lastgood.torch.undo import copies
from lastgood.torch.undo.copies import CopyTarget
from lastgood.torch.undo.metrics import SavedMetrics

_ALWAYS_COPIED = 16 * 2**20  # bytes of unoptimized weights that are worth a copy in any run


class SavedState(Protocol):
    """A copy of some part of the state. It can be restored more than once."""

    def restore(self) -> None: ...


class SavedGroup:
    """Several copies, which are restored in order."""

    def __init__(self, *members: SavedState) -> None:
        self._members = members

    def restore(self) -> None:
        for member in self._members:
            member.restore()


class SavedWeights:
    """Weights, which are restored in place."""

    def __init__(self, weights: Iterable[Tensor], target: CopyTarget) -> None:
        self._saved = copies.save_all([w for w in weights if not is_lazy(w)], target)

    def restore(self) -> None:
        for saved in self._saved:
            saved.restore()


class SavedBuffers:
    """Modules' own buffers, which a step may replace as well as change."""

    def __init__(self, modules: Iterable[nn.Module], target: CopyTarget) -> None:
        found = [
            (module, key, buffer)
            for module in modules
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

    def __init__(self, optimizers: Iterable[Optimizer], target: CopyTarget) -> None:
        self._saved = []
        for optimizer in optimizers:
            options = [{k: g[k] for k in g if k != "params"} for g in optimizer.param_groups]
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


def before_update(optimizer: Optimizer, target: CopyTarget = "device") -> SavedState:
    """All that one optimizer's step changes."""
    return SavedGroup(
        SavedWeights(weights_of(optimizer), target),
        SavedOptimizerState(optimizer, target),
        SavedGroupOptions([optimizer], target),
    )


def before_forward(
    index: TensorIndex, all_weights: bool = False, low_memory: bool = False
) -> SavedState:
    """All that a step may change outside of the optimizers, as far as that is cheap to copy."""
    weights = index.unoptimized + [w for w in index.optimized if all_weights or not w.requires_grad]
    if weights and not all_weights:
        # Enough for an average of the weights or a codebook, but not for a large frozen base.
        trained = (weight for weight in index.optimized if weight.requires_grad)
        budget = _ALWAYS_COPIED + (0 if low_memory else sum(map(_nbytes, trained)))
        weights = _smallest_within(weights, budget)
    if not (weights or index.buffered or index.metrics or index.state.scalers or index.state.ema):
        return SavedGroup()
    return SavedGroup(_model_state(index, weights, "device"), SavedMetrics(index.metrics))


def snapshot(index: TensorIndex, target: CopyTarget) -> SavedState:
    """All that a rollback rewinds."""
    state = index.state
    return SavedGroup(
        _model_state(index, [weight for _, weight in index.weights()], target),
        *(SavedOptimizerState(optimizer, target) for optimizer in state.optimizers),
        *(SavedStateDict(scheduler, target) for scheduler in state.schedulers),
        SavedGroupOptions(state.optimizers, target),
    )


def _model_state(index: TensorIndex, weights: list[Tensor], target: CopyTarget) -> SavedState:
    """`weights`, and all buffers, loss scalers and averages of the weights."""
    attributes: list[tuple[object, str]] = [
        (scaler, name) for scaler in index.state.scalers for name in _compat.SCALER_STATE
    ]
    modules = [module for _, module in index.buffered]
    for owner, name in index.state.ema:
        average = getattr(owner, name)
        if isinstance(average, nn.Module):
            weights = [*weights, *average.parameters()]
            modules += average.modules()
        else:
            attributes.append((owner, name))
    return SavedGroup(
        SavedWeights(weights, target),
        SavedBuffers(modules, target),
        SavedAttributes(attributes, target),
    )


def _smallest_within(weights: Sequence[Tensor], budget: int) -> list[Tensor]:
    chosen = []
    for weight in sorted(weights, key=_nbytes):
        budget -= _nbytes(weight)
        if budget < 0:
            break
        chosen.append(weight)
    return chosen


def _nbytes(weight: Tensor) -> int:
    return 0 if is_lazy(weight) else dtensor.local(weight).numel() * weight.element_size()
