"""The random streams of a run: the global ones, and the generators of its data loaders."""

import ctypes
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from lastgood.torch.undo.copies import mapped

_TWISTER = 625 * 4  # bytes in the state of a Mersenne Twister

_last: tuple[bytes, Any] = (b"", None)


def generators_of(loaders: Iterable[Any]) -> list[torch.Generator]:
    found = []
    for loader in loaders:
        batcher = getattr(loader, "batch_sampler", None)
        for owner in (loader, getattr(loader, "sampler", None), getattr(batcher, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                found.append(generator)
    return found


def capture(device: torch.device, generators: Sequence[torch.Generator] = ()) -> dict[str, Any]:
    """Quick enough for every step. Pass the result through `storable` to save it."""
    state = {
        "python": random.getstate(),
        "numpy": _numpy(),
        "torch": torch.get_rng_state(),
        "generators": [generator.get_state() for generator in generators],
    }
    if device.type not in ("cpu", "meta"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _numpy() -> Any:
    """Reading it takes as long as a small model's forward pass, and most steps leave it alone."""
    global _last
    generator, (known, state) = np.random.get_bit_generator(), _last  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    raw = ctypes.string_at(generator.ctypes.state_address, _TWISTER)
    # A spare normal deviate is kept apart, and can be drawn with no change to these bytes.
    if raw != known or state["has_gauss"]:
        state = np.random.get_state(legacy=False)
        _last = raw, state
    return state


def storable(state: dict[str, Any]) -> dict[str, Any]:
    """With NumPy's state as lists, which `weights_only=True` can load."""
    return state | {"numpy": mapped(state["numpy"], np.ndarray, np.ndarray.tolist)}


def apply(
    state: dict[str, Any], device: torch.device, generators: Sequence[torch.Generator] = ()
) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    for generator, saved in zip(generators, state["generators"], strict=False):
        generator.set_state(saved.cpu())
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)
