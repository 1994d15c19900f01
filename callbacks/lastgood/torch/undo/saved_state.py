"""The copies that undo a step, and the snapshots that undo many."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lastgood.torch import _compat, dtensor
from lastgood.torch.state import TensorIndex, weights_of
from lastgood.torch.undo import copies
from lastgood.torch.undo.copies import CopyTarget
from lastgood.torch.undo.metrics import SavedMetrics

_SMALL = 16 * 2**20  # bytes of unoptimized weights that are always worth a copy


class SavedState(Protocol):
    def restore(self) -> None: ...


class SavedGroup:
    def __init__(self, *held: SavedState) -> None:
        self._held = held

    def restore(self) -> None:
        for held in self._held:
            held.restore()


class SavedWeights:
    def __init__(self, weights: Iterable[Tensor], where: CopyTarget) -> None:
        self._saved = copies.save_all([w for w in weights if not is_lazy(w)], where)

    def restore(self) -> None:
        copies.restore(self._saved)


class SavedBuffers:
    def __init__(self, modules: Iterable[nn.Module], where: CopyTarget) -> None:
        found = [
            (module, key, buffer)
            for module in modules
            for key, buffer in _compat.own_buffers(module).items()
            if not is_lazy(buffer)
        ]
        saved = iter(copies.save_all([buffer for *_, buffer in found if buffer is not None], where))
        self._saved = [(m, key, None if b is None else next(saved)) for m, key, b in found]

    def restore(self) -> None:
        for module, key, saved in self._saved:
            buffers = _compat.own_buffers(module)
            now: Any = buffers.get(key)
            # A cache that has grown, such as a rotary table: the module remembers its new size.
            cache = now is not None and not _compat.is_persistent(module, key)
            resized = cache and (saved is None or saved.shape != now.shape)
            if not resized or now.isnan().any():
                buffers[key] = copies.restore(saved)


class SavedAttributes:
    def __init__(self, places: Iterable[tuple[Any, str]], where: CopyTarget) -> None:
        self._saved = [(o, name, copies.save(getattr(o, name), where)) for o, name in places]

    def restore(self) -> None:
        for owner, name, saved in self._saved:
            setattr(owner, name, copies.restore(saved))


class SavedGroupOptions:
    """The learning rate, and whatever else an optimizer keeps in its parameter groups."""

    def __init__(self, optimizers: Iterable[Optimizer], where: CopyTarget) -> None:
        self._saved = [
            (o, [copies.save({k: g[k] for k in g if k != "params"}, where) for g in o.param_groups])
            for o in optimizers
        ]

    def restore(self) -> None:
        for optimizer, saved in self._saved:
            for group, options in zip(optimizer.param_groups, saved, strict=False):
                group.update(copies.restore(options))


class SavedOptimizerState:
    def __init__(self, optimizer: Optimizer, where: CopyTarget) -> None:
        self._optimizer = optimizer
        self._saved = copies.save(dict(optimizer.state), where)

    def restore(self) -> None:
        self._optimizer.state.clear()
        self._optimizer.state.update(copies.restore(self._saved))


class SavedStateDict:
    def __init__(self, owner: Any, where: CopyTarget) -> None:
        self._owner = owner
        self._saved = copies.save(owner.state_dict(), where)

    def restore(self) -> None:
        self._owner.load_state_dict(copies.restore(self._saved))


def before_update(optimizer: Optimizer, where: CopyTarget = "device") -> SavedState:
    """All that one optimizer's step changes."""
    weights = SavedWeights(weights_of(optimizer), where)
    return SavedGroup(
        weights, SavedOptimizerState(optimizer, where), SavedGroupOptions([optimizer], where)
    )


def before_forward(
    inventory: TensorIndex, everything: bool = False, lean: bool = False
) -> SavedState:
    """All that a step may change outside of the optimizers, as far as that is cheap to copy."""
    others = inventory.unoptimized + [
        w for w in inventory.optimized if everything or not w.requires_grad
    ]
    if others and not everything:
        # Enough for an average of the weights or a codebook, but not for a large frozen base.
        trained = (weight for weight in inventory.optimized if weight.requires_grad)
        others = _within(others, _SMALL + (0 if lean else sum(map(_bytes, trained))))
    parts = inventory.parts
    if not (others or inventory.buffered or inventory.metrics or parts.scalers or parts.shadows):
        return SavedGroup()
    return SavedGroup(_side(inventory, others, "device"), SavedMetrics(inventory.metrics))


def snapshot(inventory: TensorIndex, where: CopyTarget) -> SavedState:
    parts = inventory.parts
    return SavedGroup(
        _side(inventory, [weight for _, weight in inventory.weights()], where),
        *(SavedOptimizerState(optimizer, where) for optimizer in parts.optimizers),
        *(SavedStateDict(scheduler, where) for scheduler in parts.schedulers),
        SavedGroupOptions(parts.optimizers, where),
    )


def _side(inventory: TensorIndex, weights: list[Tensor], where: CopyTarget) -> SavedState:
    places = [(scaler, name) for scaler in inventory.parts.scalers for name in _compat.SCALER_STATE]
    modules = [module for _, module in inventory.buffered]
    for owner, name in inventory.parts.shadows:
        if isinstance(shadow := getattr(owner, name), nn.Module):
            weights = [*weights, *shadow.parameters()]
            modules += shadow.modules()
        else:
            places.append((owner, name))
    return SavedGroup(
        SavedWeights(weights, where), SavedBuffers(modules, where), SavedAttributes(places, where)
    )


def _within(weights: Sequence[Tensor], budget: int) -> list[Tensor]:
    chosen = []
    for weight in sorted(weights, key=_bytes):
        budget -= _bytes(weight)
        if budget < 0:
            break
        chosen.append(weight)
    return chosen


def _bytes(weight: Tensor) -> int:
    return 0 if is_lazy(weight) else dtensor.local(weight).numel() * weight.element_size()
