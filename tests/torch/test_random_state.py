"""The random state of a model that is spread over several accelerators, against an imitation."""

from types import SimpleNamespace

import torch

from lastgood.torch import rng


def imitate_devices(monkeypatch, count):
    states = {index: torch.tensor([index]) for index in range(count)}
    module = SimpleNamespace(
        device_count=lambda: count,
        get_rng_state=lambda device: states[device.index],
        set_rng_state=lambda state, device: states.update({device.index: state}),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    return states


def test_every_device_gets_its_state_back(monkeypatch):
    states = imitate_devices(monkeypatch, 3)
    before, saved = dict(states), rng.capture(torch.device("cuda", 1))
    states.update(dict.fromkeys(states, torch.tensor([9])))
    rng.restore(saved, torch.device("cuda", 1))
    assert states == before


def test_with_fewer_devices_the_models_own_still_gets_its_state(monkeypatch):
    imitate_devices(monkeypatch, 4)
    saved = rng.capture(torch.device("cuda", 2))
    states = imitate_devices(monkeypatch, 2)
    rng.restore(saved, torch.device("cuda", 0))
    assert states == {0: 2, 1: 3}
