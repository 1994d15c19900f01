"""What the guard itself knows of a run. Every checkpoint carries most of it."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto

from lastgood.core.incident import Action, Incident
from lastgood.core.policy import Policy
from lastgood.core.settings import Settings
from lastgood.detection.finite import FiniteChecker
from lastgood.detection.monitor import DivergenceMonitor
from lastgood.detection.setbacks import SetbackWatch
from lastgood.detection.starvation import StarvationWatch
from lastgood.recovery.escalation import EscalationState, Failure, after_failure, are_piling_up
from lastgood.recovery.retention import Ancestor


class RunStatus(Enum):
    """Where a run is in its life. A halted run may step again, and a closed one start again."""

    NEW = auto()
    STARTED = auto()  # and waiting for its first step
    RUNNING = auto()
    HALTED = auto()
    CLOSED = auto()


@dataclass
class RunState:
    """The state that a run's parts share. It is the same on every rank.

    Attributes:
        step: The index of the next attempt.
        healthy_steps: Those that went into the live state. This count rewinds in a rollback.
        counts: The incidents so far, by action.
        lineage: The checkpoints that the live state descends from.
        settings: The hyper-parameters in force, as plain values by name.
        setbacks: The loss since the best snapshot. Like the snapshots, it is in no checkpoint.
        starvation: How far the gradient reaches. It is in no checkpoint either.
        last_incident: That of the last attempt, or None if that was healthy.
        gradient_norm: That of the last healthy step, ahead of any clipping.
        weight_size: The mean of the weights' norms, as it was last measured.
        saved_step: That of the newest resume point. Of a background save, only rank 0 learns.
        pid: The process that trains.
    """

    checker: FiniteChecker
    monitor: DivergenceMonitor
    step: int = 0
    healthy_steps: int = 0
    escalation: EscalationState = field(default_factory=EscalationState)
    counts: defaultdict[Action, int] = field(default_factory=lambda: defaultdict(int))
    lineage: list[Ancestor] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    setbacks: SetbackWatch = field(default_factory=SetbackWatch)
    starvation: StarvationWatch = field(default_factory=StarvationWatch)
    status: RunStatus = RunStatus.NEW
    last_incident: Incident | None = None
    gradient_norm: float | None = None
    weight_size: float | None = None
    saved_step: int = 0
    pid: int = field(default_factory=os.getpid)

    @property
    def is_training(self) -> bool:
        return self.status in (RunStatus.STARTED, RunStatus.RUNNING)

    @property
    def in_forked_child(self) -> bool:
        """Whether this is a copy of the process that trains, which must leave the run alone."""
        return self.pid != os.getpid()

    @property
    def is_diverging(self) -> bool:
        """Whether it looks so. That alone is no cause for a rollback."""
        failures = self.escalation.recent_failures
        piling_up = len(failures) > 1 and are_piling_up(self.escalation, self.step)
        return piling_up or self.monitor.is_diverging

    def would_skip(self, policy: Policy) -> bool:
        """Whether the policy would do no more than skip the next step, if that gave NaN."""
        _, decision = after_failure(self.escalation, Failure(self.step), policy)
        return decision.action == "skip"

    @property
    def metrics(self) -> dict[str, float]:
        """The run's figures for a dashboard. All are on the host already."""
        gauges = {
            "lastgood/gradient_norm": self.gradient_norm,
            "lastgood/weight_size": self.weight_size,
            "lastgood/steps_since_checkpoint": max(self.step - self.saved_step, 0),
        }
        return self.counters | {name: value for name, value in gauges.items() if value is not None}

    @property
    def counters(self) -> dict[str, float]:
        """Those of the `metrics` that seldom change."""
        return {
            "lastgood/skips": self.counts["skip"],
            "lastgood/rollbacks": self.counts["rollback"],
            "lastgood/refused_saves": self.counts["refuse_save"],
            "lastgood/lr_scale": self.escalation.lr_scale,
        }

    @property
    def sound_steps(self) -> int:
        """The count of healthy steps up to which the loss gave no cause for doubt."""
        return self.healthy_steps - self.monitor.doubtful_steps
