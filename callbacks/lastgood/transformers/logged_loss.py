"""The losses that the Trainer logs, with the rejected steps left out."""

from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from lastgood.runtime.distributed import Communicator


class _Sum(NamedTuple):
    loss: Tensor | float = 0.0
    steps: int = 0


class LoggedLoss:
    """Sums the losses as the Trainer does. Its own figures stand until a step has been rejected.

    The Trainer would put a guess in the place of a loss that is not finite.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._has_rejected = False
        self._logged = self._unlogged = self._before_step = _Sum()

    def begin_step(self) -> None:
        self._before_step = self._unlogged
        self._unlogged = _Sum(self._unlogged.loss, self._unlogged.steps + 1)

    def add(self, loss: Tensor) -> None:
        self._unlogged = _Sum(self._unlogged.loss + loss.detach().float(), self._unlogged.steps)

    def reject_step(self) -> None:
        self._has_rejected = True
        self._unlogged = self._before_step

    def correct(self, logs: dict[str, Any]) -> None:
        """For the log of some steps, or that of the whole run. All ranks make this call."""
        recent = self._unlogged
        self._logged = _Sum(self._logged.loss + recent.loss, self._logged.steps + recent.steps)
        self._unlogged = self._before_step = _Sum()
        if not self._has_rejected:
            return
        if "train_loss" in logs:
            logs["train_loss"] = self._mean(self._logged)
        elif recent.steps:
            logs["loss"] = self._mean(recent)
        else:
            logs.clear()

    def _mean(self, total: _Sum) -> float:
        return fmean(self._comm.all_gather(float(total.loss))) / max(total.steps, 1)
