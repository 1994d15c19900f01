"""The entries of a PyTorch run's own state: its weights, buffers, optimizers and the like."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lastgood.runtime.capture import Capture, Entry
from lastgood.torch import _compat, digest, dtensor, raw
from lastgood.torch.capture import copies
from lastgood.torch.capture.copies import CopyTarget, TensorCopy
from lastgood.torch.optimizers import weights_of, with_inner

# Says whether a tensor's name is one whose NaN is to be left alone.
Ignores = Callable[[str], bool]


class StateEntry(Entry):
    """A part of the training state. It is written with no comparison, which would be a wait."""

    __slots__ = ()

    def holds(self, value: Any) -> bool:
        return False

    def restore(self, value: Any) -> bool:
        self.write(value)
        return False

    def repair(self, value: Any, ignores: Ignores) -> list[str]:
        """Puts back only what is spoilt now, and names it."""
        return []


def repair(capture: Capture, ignores: Ignores) -> list[str]:
    """Restores the part of a capture that is spoilt now, and names it."""
    saved = ((entry, value) for entry, value in capture.saved if isinstance(entry, StateEntry))
    return [name for entry, value in saved for name in entry.repair(value, ignores)]


def is_spoilt(now: Sequence[Tensor], before: Sequence[Tensor]) -> bool:
    """Whether tensors have gained NaN, or at the same shapes infinities that make no mask."""

    def count(tensors: Iterable[Tensor], test: Callable[[Tensor], Tensor]) -> int:
        total = 0
        for tensor in filter(raw.is_dense, map(raw.stored_values, tensors)):
            # Few kernels take float8, and none takes a packed type such as float4.
            is_narrow = tensor.is_floating_point() and tensor.element_size() == 1
            with suppress(NotImplementedError):
                total += int(test(tensor.float() if is_narrow else tensor).sum())
        return total

    def overflows(tensor: Tensor) -> Tensor:
        zeros = tensor == 0
        is_mask = zeros.any() & (zeros | (tensor == -torch.inf)).all()
        return tensor.isinf() & ~is_mask

    if count(now, torch.isnan) > count(before, torch.isnan):
        return True
    alike = [*map(raw.shape_of, now)] == [*map(raw.shape_of, before)]
    return alike and count(now, overflows) > count(before, overflows)


class Weights(StateEntry):
    """Weights, which are restored in place. Those that are given `names` may be repaired."""

    __slots__ = ("_names", "_to")

    def __init__(
        self, weights: Iterable[Tensor], to: CopyTarget, names: Sequence[str] = ()
    ) -> None:
        super().__init__("weights", [w for w in weights if not nn.parameter.is_lazy(w)])
        self._to = to
        self._names = names

    def read(self) -> list[TensorCopy]:
        return copies.of_all(self.owner, self._to)

    def write(self, value: list[TensorCopy]) -> None:
        for copy in value:
            copy.restore()

    def repair(self, value: list[TensorCopy], ignores: Ignores) -> list[str]:
        spoilt = []
        for name, now, copy in zip(self._names, self.owner, value, strict=False):
            if not ignores(name) and is_spoilt([dtensor.local(now).detach()], [copy.load()]):
                copy.restore()
                spoilt.append(name)
        return spoilt


# A buffer's name, module and key, and its copy unless it was None.
_BufferCopy = tuple[str, nn.Module, str, TensorCopy | None]


class Buffers(StateEntry):
    """The own buffers of modules, each given with the prefix of its names."""

    __slots__ = ("_to",)

    def __init__(self, modules: Sequence[tuple[str, nn.Module]], to: CopyTarget) -> None:
        super().__init__("buffers", modules)
        self._to = to

    def read(self) -> list[_BufferCopy]:
        found = [
            (prefix + key, module, key, buffer)
            for prefix, module in self.owner
            for key, buffer in _compat.own_buffers(module).items()
            if not isinstance(buffer, nn.UninitializedBuffer)
        ]
        made = iter(copies.of_all([b for *_, b in found if b is not None], self._to))
        return [(name, m, key, None if b is None else next(made)) for name, m, key, b in found]

    def write(self, value: list[_BufferCopy]) -> None:
        for _, module, key, copy in value:
            buffers = _compat.own_buffers(module)
            if not _is_grown_cache(module, key, copy):
                buffers[key] = copy.restore() if copy else None
            elif copy and copy.tensor() is not buffers[key]:
                copy.restore()

    def repair(self, value: list[_BufferCopy], ignores: Ignores) -> list[str]:
        spoilt: list[_BufferCopy] = []
        for name, module, key, copy in value:
            now = _compat.own_buffers(module).get(key)
            if copy and now is not None and is_spoilt([dtensor.local(now)], [copy.load()]):
                spoilt += [] if ignores(name) else [(name, module, key, copy)]
        self.write(spoilt)
        return [name for name, *_ in spoilt]


def _is_grown_cache(module: nn.Module, key: str, copy: TensorCopy | None) -> bool:
    """Such as a rotary table or a mask, whose new size the module remembers."""
    now = _compat.own_buffers(module).get(key)
    if (
        now is None
        or _compat.is_persistent(module, key)
        or (copy and copy.shape == raw.shape_of(now))
    ):
        return False
    values = raw.stored_values(now)
    return not (values.isnan() | (values == torch.inf)).any()


class Nested(StateEntry):
    """Any nested state, with the functions that get it and put it back."""

    __slots__ = ("_get", "_put", "_to")

    def __init__(
        self, owner: object, get: Callable[[], Any], put: Callable[[Any], object], to: CopyTarget
    ) -> None:
        super().__init__(type(owner).__name__, owner)
        self._get = get
        self._put = put
        self._to = to

    def read(self) -> Any:
        return copies.of_nested(self._get(), self._to)

    def write(self, value: Any) -> None:
        self._put(copies.restore(value))


def attribute(owner: object, name: str, to: CopyTarget) -> Nested:
    get = functools.partial(getattr, owner, name)
    return Nested(owner, get, functools.partial(setattr, owner, name), to)


def state_dict(owner: Any, to: CopyTarget) -> Nested:
    """That of a scheduler, or of anything else that has one."""
    return Nested(owner, owner.state_dict, owner.load_state_dict, to)


def moments(optimizer: Optimizer, to: CopyTarget) -> Nested:
    """An optimizer's moments and counters."""

    def put(state: dict[Tensor, Any]) -> None:
        optimizer.state.clear()
        optimizer.state.update(state)

    return Nested(optimizer, lambda: dict(optimizer.state), put, to)


def group_options(optimizer: Optimizer, to: CopyTarget, with_rates: bool = True) -> Nested:
    """The learning rate, and whatever else an optimizer keeps in its parameter groups."""
    left_out = ("params",) if with_rates else ("params", "lr")

    def get() -> list[dict[str, Any]]:
        return [{k: g[k] for k in g if k not in left_out} for g in optimizer.param_groups]

    def put(options: list[dict[str, Any]]) -> None:
        for group, own in zip(optimizer.param_groups, options, strict=False):
            group.update(own)

    return Nested(optimizer, get, put, to)


def trained(optimizer: Optimizer, to: CopyTarget) -> list[Entry]:
    """All that one optimizer's step changes."""
    parts = (make(own, to) for own in with_inner([optimizer]) for make in (moments, group_options))
    return [Weights(weights_of(optimizer), to), *parts]


class Metric(StateEntry):
    """The running sums and lists of a torchmetrics module."""

    __slots__ = ()

    def read(self) -> tuple[dict[str, Any], dict[str, int]]:
        metric = self.owner
        names = (*(_compat.metric_states(metric) or ()), *_compat.METRIC_COUNTERS)
        values = {name: getattr(metric, name) for name in names}
        # A list only grows, and copying it at every step would take ever longer.
        lengths = {n: len(values.pop(n)) for n in names if isinstance(values[n], list)}
        return copies.of_nested(values, "device"), lengths

    def write(self, value: tuple[dict[str, Any], dict[str, int]]) -> None:
        values, lengths = value
        for name, restored in copies.restore(values).items():
            setattr(self.owner, name, restored)
        for name, length in lengths.items():
            if isinstance(items := getattr(self.owner, name), list):
                del items[length:]


class Gradients(StateEntry):
    """What some leaves have gathered, and whether they gather at all."""

    __slots__ = ()

    def read(self) -> list[tuple[Tensor | None, bool]]:
        return [(leaf.grad, leaf.requires_grad) for leaf in self.owner]

    def write(self, value: list[tuple[Tensor | None, bool]]) -> None:
        for leaf, (gradient, gathers) in zip(self.owner, value, strict=True):
            if leaf.requires_grad != gathers:
                leaf.requires_grad_(gathers)
            leaf.grad = gradient


class OwnStateDict(Entry):
    """The state dict of an object in `extra`, which may keep its state where no walk can see."""

    __slots__ = ()

    def read(self) -> tuple[Any, int] | None:
        try:
            state = self.owner.state_dict()
            return copies.of_nested(state, "host"), digest.of_state(state)
        except Exception:
            return None  # the guard's own saves report that

    def holds(self, value: tuple[Any, int] | None) -> bool:
        return value is None or digest.of_state(self.owner.state_dict()) == value[1]

    def write(self, value: tuple[Any, int]) -> None:
        self.owner.load_state_dict(copies.restore(value[0]))
