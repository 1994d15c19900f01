"""Makes an optimizer's update smaller after a rollback, unseen by any scheduler."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.torch import dtensor
from lastgood.torch.optimizers import is_predictable, weights_of, with_inner

_StateKey = tuple[int, str]  # an optimizer's id, and a key in its state


@contextmanager
def scaled_update(optimizer: Optimizer, scale: float, on_host: bool) -> Iterator[None]:
    """Multiplies the update made in this block by `scale`."""
    if not is_predictable(optimizer):
        before = UpdateStart(optimizer, on_host)
        yield
        before.scale_update(scale)
        return
    rates = [(group, group["lr"]) for group in optimizer.param_groups]
    for group, rate in rates:
        group["lr"] = rate * scale
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate


class UpdateStart:
    """Where an update began, so that it can be shortened whatever the optimizer does with its rate.

    Some optimizers keep weights of their own, and set the model's from them: a schedule-free one's
    iterate, a master copy in float32. Those move less too, or the next step would catch up.

    Args:
        on_host: The device has no room for the copies.
    """

    def __init__(self, optimizer: Optimizer, on_host: bool) -> None:
        self._optimizer = optimizer
        self._weights = {id(w): _copy(w, on_host) for w in weights_of(optimizer)}
        self._state = {
            (key, id(weight)): _copy(value, on_host)
            for key, pairs in _iterates(optimizer).items()
            for weight, value in pairs
        }
        self._known = set(_shaped_like_weights(optimizer))

    def scale_update(self, scale: float) -> None:
        for key, pairs in _iterates(self._optimizer).items():
            for weight, value in pairs:
                # One that this update has made began as the weight.
                default = None if key in self._known else self._weights[id(weight)]
                before = self._state.get((key, id(weight)), default)
                if before is not None:
                    _move_back(value, before, scale)
        for weight in weights_of(self._optimizer):
            _move_back(weight, self._weights[id(weight)], scale)


def _copy(tensor: Tensor, on_host: bool) -> Tensor:
    value = dtensor.local(tensor).detach()
    with suppress(torch.OutOfMemoryError):
        if not on_host:
            return value.clone()
    return value.to("cpu", copy=True)


def _move_back(tensor: Tensor, before: Tensor, scale: float) -> None:
    # An allowed infinity stays as it is, where the difference would be NaN.
    now = dtensor.local(tensor).data
    before = before.to(now.device)
    now.copy_(torch.where(before.isfinite(), before + scale * (now - before), now))


def _shaped_like_weights(optimizer: Optimizer) -> dict[_StateKey, list[tuple[Tensor, Tensor]]]:
    found = defaultdict(list)
    for owner in with_inner([optimizer]):
        for weight in weights_of(owner):
            # A sharding optimizer that has been loaded has None for other ranks' weights.
            for key, value in (owner.state.get(weight) or {}).items():
                dense = isinstance(value, Tensor) and value.layout is torch.strided
                if dense and value.is_floating_point() and value.shape == weight.shape:
                    found[id(owner.state), key].append((weight, value))
    return found


def _iterates(optimizer: Optimizer) -> dict[_StateKey, list[tuple[Tensor, Tensor]]]:
    """The state that lies nearer to the weights than zero does. Moments never do."""
    found = {}
    for key, pairs in _shaped_like_weights(optimizer).items():
        local = [(dtensor.local(w).detach().float(), dtensor.local(v).float()) for w, v in pairs]
        distance = sum(float((value - w).nan_to_num(0, 0, 0).square().sum()) for w, value in local)
        if distance < 0.9 * sum(float(w.nan_to_num(0, 0, 0).square().sum()) for w, _ in local):
            found[key] = list({id(value): (weight, value) for weight, value in pairs}.values())
    return found
