"""The random streams of a run: the global ones, and the generators of its data loaders."""

import ctypes
import random
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from lastgood.runtime import streams
from lastgood.runtime.capture import RandomStream
from lastgood.storage.schema import StoredRng
from lastgood.torch import tree

RngState = StoredRng

_TWISTER_BYTES = 625 * 4  # in the state of a Mersenne Twister

_last_numpy_state: tuple[bytes, Any] = (b"", None)


def generators_of(loaders: Iterable[object]) -> list[torch.Generator]:
    found = []
    for loader in loaders:
        batcher = getattr(loader, "batch_sampler", None)
        for owner in (loader, getattr(loader, "sampler", None), getattr(batcher, "sampler", None)):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                found.append(generator)
        # That of Accelerate's loader, which may be too deep in its samplers for the search above.
        shared = getattr(loader, "synchronized_generator", None)
        if isinstance(shared, torch.Generator):
            found.append(shared)
    return found


def text_stream(name: str, value: Any) -> RandomStream | None:
    """The entry for a generator of any library, with text for its states. Otherwise None."""
    if issubclass(type(value), torch.Generator):
        return _as_text(name, value.get_state, value.set_state)
    stream = streams.of(name, value)
    return stream and streams.as_text(stream)


def global_streams(device: torch.device) -> list[RandomStream]:
    """With text for their states."""
    named = {"python": random, "numpy": np.random, "torch": torch.default_generator}
    found = [text_stream(name, value) for name, value in named.items()]
    if device.type not in ("cpu", "meta"):
        module = torch.get_device_module(device)
        put = partial(module.set_rng_state, device=device)
        found.append(_as_text(device.type, partial(module.get_rng_state, device), put))
    return [*filter(None, found)]


def capture(
    device: torch.device,
    generators: Sequence[torch.Generator] = (),
    loader_parts: Sequence[RandomStream] = (),
) -> RngState:
    """The streams' state. It is quick enough for every step; `storable` makes it fit to save."""
    state = {
        "python": random.getstate(),
        "numpy": _numpy_state(),
        "torch": torch.get_rng_state(),
        "generators": [generator.get_state() for generator in generators],
    }
    if loader_parts:
        state["loader_parts"] = {part.name: part.read() for part in loader_parts}
    if device.type not in ("cpu", "meta"):
        module = torch.get_device_module(device)
        state[device.type] = module.get_rng_state(device)
        state["other_devices"] = [module.get_rng_state(other) for other in _others(device)]
    return cast(RngState, state)


def equal(one: RngState, other: RngState) -> bool:
    def plain(state: RngState) -> object:
        return tree.map_leaves(storable(state), tree.is_tensor, lambda _, tensor: tensor.tolist())

    return plain(one) == plain(other)


def storable(state: RngState) -> StoredRng:
    """With NumPy's state as lists, which `weights_only=True` can load."""
    stored = state.copy()
    stored["numpy"] = tree.map_leaves(
        state["numpy"], lambda node: isinstance(node, np.ndarray), lambda _, array: array.tolist()
    )
    return stored


def restore(
    state: RngState,
    device: torch.device,
    generators: Sequence[torch.Generator] = (),
    loader_parts: Sequence[RandomStream] = (),
) -> None:
    for part in loader_parts:
        if part.name in state.get("loader_parts", ()):
            part.write(state["loader_parts"][part.name])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    for generator, saved in zip(generators, state["generators"], strict=False):
        generator.set_state(saved.cpu())
    on_device: Any = state.get(device.type)
    if on_device is not None:
        module = torch.get_device_module(device)
        module.set_rng_state(on_device.cpu(), device)
        for other, saved in zip(_others(device), state.get("other_devices", ()), strict=False):
            module.set_rng_state(saved.cpu(), other)


def _as_text(
    name: str, get: Callable[[], torch.Tensor], put: Callable[[torch.Tensor], object]
) -> RandomStream:
    def write(text: str) -> None:
        put(torch.frombuffer(bytearray(b64decode(text)), dtype=torch.uint8))

    return RandomStream(name, get, lambda: b64encode(get().numpy().data).decode(), write)


def _others(device: torch.device) -> list[torch.device]:
    """The devices of its type, over which a model may be spread, counting on from this one."""
    count = torch.get_device_module(device).device_count()
    own = device.index or 0
    return [torch.device(device.type, (own + offset) % count) for offset in range(1, count)]


def _numpy_state() -> Any:
    """Cached, since reading it takes as long as a small model's forward pass."""
    global _last_numpy_state
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    known, state = _last_numpy_state
    raw = ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
    # A spare normal deviate is kept apart, and can be drawn with no change to these bytes.
    if raw != known or state["has_gauss"]:
        state = np.random.get_state(legacy=False)
        _last_numpy_state = raw, state
    return state
