"""All that the processes must agree on in a healthy step, as one short vector that is summed."""

import math
from typing import NamedTuple

from lastgood.detection.spikes import GRADIENT_NORM, LOSS, StepStats
from lastgood.runtime.distributed import Communicator


class StepFlags(NamedTuple):
    """A flag counts the processes that raised it.

    Attributes:
        bad: The step has failed.
        risky: Its update may fail.
        save: A timed checkpoint is due.
        terminate, interrupt: SIGTERM or Ctrl-C has come.
        large: Snapshots go to disk.
        losses, loss: How many processes have a loss, and their sum.
        gradients, square: The same for the gradient's squared norm.
        weighed, log_size: The same for the logarithm of the weights' size.
    """

    bad: float = 0
    risky: float = 0
    save: float = 0
    terminate: float = 0
    interrupt: float = 0
    large: float = 0
    losses: float = 0
    loss: float = 0
    gradients: float = 0
    square: float = 0
    weighed: float = 0
    log_size: float = 0

    def showing(self, sizes: StepStats, size: float) -> "StepFlags":
        norm = sizes.get(GRADIENT_NORM, 0.0)
        return self._replace(
            losses=LOSS in sizes,
            loss=sizes.get(LOSS, 0.0),
            gradients=GRADIENT_NORM in sizes,
            square=norm * norm,
            weighed=size > 0,
            log_size=math.log(size or 1),
        )

    def counted(self, team: Communicator) -> "StepFlags":
        return StepFlags(*team.sum([float(value) for value in self]))

    @property
    def sizes(self) -> dict[str, float]:
        """Means over the processes."""
        sizes = {LOSS: self.loss / self.losses} if self.losses else {}
        return sizes | (
            {GRADIENT_NORM: math.sqrt(self.square / self.gradients)} if self.gradients else {}
        )

    @property
    def size(self) -> float | None:
        return math.exp(self.log_size / self.weighed) if self.weighed else None
