"""`Verdict`: what is known of one step. `StepPlan`: what that step may know of the run."""

from collections.abc import Mapping
from typing import NamedTuple

from lastgood.core.incident import BadTensor
from lastgood.core.stats import StepStats
from lastgood.recovery.escalation import FailureKind


class Verdict(NamedTuple):
    """A step as one rank has seen it, or after `Run.agree` as all have.

    Attributes:
        stats: Its loss and its gradients' norm, as far as they were read.
        cause: What is wrong with it. None if it is healthy so far.
        tensors: Those that hold NaN or Inf on this rank.
        remark: Evidence besides `tensors`, for the incident's reason.
        on_trial: Its update is still to come, and may have to be undone.
        weight_norm: The weights' `mean_norm`, or 0 if it was not read.
        short_of_memory: The device has no room for copies of the state.
        clipped_by: The factor by which the gradients' norm was larger ahead of clipping.
        local_loss: The loss is this rank's own, and not one value for all.
        updaters: Where a run has several optimizers, the names of those that have stepped, or in a
            bad step of those whose update has failed.
    """

    stats: StepStats
    cause: FailureKind | None = None
    tensors: tuple[BadTensor, ...] = ()
    remark: str = ""
    on_trial: bool = False
    weight_norm: float = 0.0
    local_loss: bool = True
    updaters: tuple[str, ...] = ()
    short_of_memory: bool = False
    clipped_by: float = 1.0

    def with_remark(self, remark: str) -> "Verdict":
        return self._replace(remark="; ".join(filter(None, (self.remark, remark))))


class StepPlan(NamedTuple):
    """All that a step may know of the run.

    Attributes:
        first: It is the first step after a start or a halt.
        lr_scale: The factor on the weights' update.
        spike_limits: For each statistic, the value above which the step is a spike.
        collapsed: The run has collapsed, so the step is rejected whatever it gives.
    """

    first: bool
    lr_scale: float
    spike_limits: Mapping[str, float]
    collapsed: bool
