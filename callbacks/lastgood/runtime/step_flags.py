"""All that the ranks must agree on in a healthy step, as one short vector that is summed."""

import math
from typing import NamedTuple

from lastgood.core.stats import GRADIENT_NORM, LOSS
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.verdict import Verdict


class StepFlags(NamedTuple):
    """One rank's flags and statistics. After the all-reduce, a flag counts the ranks that set it.

    Attributes:
        bad, on_trial, short_of_memory: As the rank's `Verdict` says.
        save_due: A timed checkpoint is due.
        sigterm, sigint, requeue: That signal has come.
        snapshots_on_disk: They are too large for memory.
        starved: The gradient does not reach most layers.
        has_loss, has_gradient, has_weights: Whether the value that follows it was measured.
    """

    bad: float = 0
    on_trial: float = 0
    short_of_memory: float = 0
    save_due: float = 0
    sigterm: float = 0
    sigint: float = 0
    requeue: float = 0
    snapshots_on_disk: float = 0
    starved: float = 0
    has_loss: float = 0
    loss: float = 0
    has_gradient: float = 0
    squared_gradient_norm: float = 0
    has_weights: float = 0
    log_weight_norm: float = 0

    def with_verdict(self, verdict: Verdict) -> "StepFlags":
        stats = verdict.stats
        gradient_norm = stats.get(GRADIENT_NORM, 0.0)
        return self._replace(
            bad=verdict.cause is not None,
            on_trial=verdict.on_trial,
            short_of_memory=verdict.short_of_memory,
            has_loss=LOSS in stats,
            loss=stats.get(LOSS, 0.0),
            has_gradient=GRADIENT_NORM in stats,
            squared_gradient_norm=gradient_norm * gradient_norm,
            has_weights=verdict.weight_norm > 0,
            log_weight_norm=math.log(verdict.weight_norm or 1),
        )

    def all_reduce(self, comm: Communicator) -> "StepFlags":
        return StepFlags(*comm.all_reduce([float(value) for value in self]))

    @property
    def weight_norm(self) -> float:
        return math.exp(self.log_weight_norm / self.has_weights) if self.has_weights else 0.0

    def applied_to(self, own: Verdict) -> Verdict:
        """A rank's verdict, with what all have found and the means of their statistics."""
        stats = {}
        if self.has_loss:
            stats[LOSS] = self.loss / self.has_loss
        if self.has_gradient:
            stats[GRADIENT_NORM] = math.sqrt(self.squared_gradient_norm / self.has_gradient)
        return own._replace(
            stats=stats,
            cause="nonfinite" if self.bad else None,
            on_trial=bool(self.on_trial),
            short_of_memory=bool(self.short_of_memory),
            weight_norm=self.weight_norm,
        )
