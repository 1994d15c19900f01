"""Recognises by their values that the loop has edited the weights, as through `data`."""

from collections import deque
from typing import NamedTuple

import numpy as np

from lastgood.core.stats import GRADIENT_NORM, LOSS, StepStats
from lastgood.runtime.distributed import Communicator
from lastgood.torch.step.attempt import Attempt

_STEPS = 20  # with which the latest is compared
_HIGHER = 1.1  # times the highest of their losses
_SUDDEN = 10  # times the most that an update among them has changed a norm
_LEAST = 0.01  # of that norm
_ORDINARY = 3  # times the greatest of their pushes


class _Seen(NamedTuple):
    """A step's loss, the weights' norms as it began, and its gradients' norm times its rate."""

    loss: float
    norms: list[float]
    push: float


class EditWatch:
    """An edit moves a weight far more than an ordinary update does, and the loss jumps with it."""

    def __init__(self) -> None:
        self._seen: deque[_Seen] = deque(maxlen=_STEPS)

    def shows_edit(self, attempt: Attempt, stats: StepStats, comm: Communicator) -> bool:
        """Takes a healthy step. All ranks have its `stats`, and give the same answer."""
        assert attempt.checks.weights is not None
        seen = self._seen
        groups = attempt.index.state.optimizers[0].param_groups
        rate = groups[0].get("lr") if groups else None
        push = stats.get(GRADIENT_NORM, 0.0) * (rate if type(rate) is float else 1.0)
        now = _Seen(stats.get(LOSS, 0.0), attempt.checks.weights.values, push)
        highest = max(seen).loss if len(seen) == _STEPS else np.inf
        has_jumped = now.loss > highest + (_HIGHER - 1) * abs(highest)
        is_edited = has_jumped and any(comm.all_gather(self._is_unexplained(now)))
        seen.append(now)
        return is_edited

    def _is_unexplained(self, now: _Seen) -> bool:
        *earlier, last = self._seen
        is_ordinary = last.push <= _ORDINARY * max(step.push for step in earlier)
        if not is_ordinary or len({len(step.norms) for step in (*self._seen, now)}) > 1:
            return False
        norms = np.nan_to_num([step.norms for step in (*self._seen, now)], posinf=0.0)
        changes = np.abs(np.diff(norms, axis=0))
        least = np.maximum(_SUDDEN * changes[:-1].max(0), _LEAST * norms[-2])
        return bool((changes[-1] > least).any())
