"""Python state that a step moves, and buffers that it fills. The Trainer's tests use these too."""

import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from tests.support import unseen


class Mover:
    """Moves a counter, a list, a helper and three generators on each of some objects."""

    def __init__(self):
        self.log = unseen(found={})  # by call: what it has found, and then what each rerun has

    def equip(self, *owners):
        for owner in owners:
            owner.count = 0
            owner.history = []
            owner.helper = SimpleNamespace(totals={"drawn": 0.0})
            owner.streams = torch.Generator(), np.random.default_rng(0), random.Random(0)

    def move(self, call, *owners):
        """Returns a factor near 1 that depends on all of that state."""
        for owner in owners:
            in_torch, in_numpy, in_python = owner.streams
            drawn = torch.rand((), generator=in_torch).item() + in_numpy.random()
            owner.count += 1
            owner.history.append(drawn + in_python.random())
            owner.helper.totals["drawn"] += owner.history[-1]
        found = [(o.count, len(o.history), o.helper.totals["drawn"]) for o in owners]
        self.log.found.setdefault(call, []).append(found)
        return 1 + sum(sum(values) for values in found) % 1 / 100

    def first_found(self):
        return {call: found[0] for call, found in self.log.found.items()}

    def rerun_calls(self):
        """Those that were made again. Each time, they must have found the same state.

        Only the experiments that draw again may have found other random numbers.
        """
        for first, *reruns in self.log.found.values():
            redrawn = [again for again in reruns if again != first]
            assert reruns[:1] in ([], [first]) and len(redrawn) <= len(reruns) / 2
            assert all(
                [own[:2] for own in again] == [own[:2] for own in first] for again in redrawn
            )
        return [call for call, found in self.log.found.items() if len(found) > 1]


class Masking(nn.Module):
    """Passes its input on. Once `wanted`, it builds a causal mask into a buffer."""

    def __init__(self):
        super().__init__()
        self.wanted = False
        self.register_buffer("mask", torch.zeros(3, 3))

    def forward(self, x):
        if self.wanted and not self.mask.isinf().any():
            self.mask = torch.full((3, 3), -torch.inf, device=x.device).triu(1)
        return x * self.mask.softmax(-1)[-1].sum()
