"""Skip, roll back or halt: one pure state machine for every framework."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lastgood.core.policy import Policy

WINDOW = 100  # attempts over which the skip rate is taken
LASTING = 300  # healthy steps after a rollback that refill the budget of rollbacks
RECOVERY = 1000  # healthy steps after which a lowered step size doubles
_SEVERAL = 3
_RELAPSE = 4  # the factor on that wait, each time that a doubling is followed by a rollback

Trouble = Literal["nonfinite", "spike", "collapse"]
_GAVE = {"nonfinite": "NaN or Inf", "spike": "huge values"}


class Failure(NamedTuple):
    """The verdict on a bad step.

    Attributes:
        step: The attempt's index.
        blamed: Its batch held NaN or Inf where the healthy batches did not.
        undone: The state from before the step is back, and finite.
        trouble: A "collapse" is the fault of the steps before, so no skip can help.
    """

    step: int
    blamed: bool = False
    undone: bool = True
    trouble: Trouble = "nonfinite"


@dataclass(frozen=True)
class Decision:
    """What to do about a bad step.

    Attributes:
        restore: Which snapshot must come back first, if any.
        diverged: A halt whose last finite state is probably doomed.
    """

    action: Literal["skip", "rollback", "halt"]
    reason: str
    restore: Literal["newest", "confirmed"] | None = None
    diverged: bool = False


class EscalationState(NamedTuple):
    """All that the ladder remembers. `raised` says that `lr_scale` last went up."""

    streak: int = 0
    recent: tuple[Failure, ...] = ()
    rollbacks: int = 0
    healthy_since_rollback: int = 0
    succeeded: bool = False
    lr_scale: float = 1.0
    patience: int = RECOVERY
    raised: bool = False


def passed(ladder: EscalationState, steps: int = 1) -> EscalationState:
    """The ladder after one or more healthy steps in a row."""
    healthy = ladder.healthy_since_rollback + steps
    rollbacks = 0 if healthy >= LASTING else ladder.rollbacks
    scale, patience, raised = ladder.lr_scale, ladder.patience, ladder.raised
    if scale < 1 and (doublings := healthy // patience - (healthy - steps) // patience):
        scale, raised = min(1.0, scale * 2**doublings), True
    return EscalationState(0, ladder.recent, rollbacks, healthy, True, scale, patience, raised)


def room(ladder: EscalationState) -> int | None:
    """The healthy steps until the step size changes."""
    if ladder.lr_scale == 1:
        return None
    return ladder.patience - ladder.healthy_since_rollback % ladder.patience


def failed(
    ladder: EscalationState, failure: Failure, policy: Policy
) -> tuple[EscalationState, Decision]:
    """The ladder after a bad step, and what to do about that step."""
    recent = (*(f for f in ladder.recent if f.step > failure.step - WINDOW), failure)
    ladder = ladder._replace(streak=ladder.streak + 1, recent=recent)

    if not failure.undone:
        return _escalate(ladder, policy, "the step could not be undone", "newest", ())
    if failure.trouble == "collapse":
        return _escalate(ladder, policy, "the run has collapsed", "confirmed", ())
    if ladder.streak > policy.max_skips:
        streak = recent[-ladder.streak :]
        trouble = _described(streak, f"{ladder.streak} steps in a row")
        return _escalate(ladder, policy, trouble, "confirmed", streak)
    # Rounded, because 100 * 0.29 is just under 29.
    if len(recent) > round(WINDOW * policy.max_skip_rate, 6):
        trouble = _described(recent, f"{len(recent)} of the last {WINDOW} steps")
        return _escalate(ladder, policy, trouble, "confirmed", recent)
    return ladder, Decision("skip", _described(recent[-1:], "it"))


def spikes_have_lasted(ladder: EscalationState, step: int, policy: Policy) -> bool:
    """Whether a spike at `step` would be one too many to skip, and follows several others."""
    after = sum(f.trouble == "spike" and f.step > step - WINDOW for f in ladder.recent)
    decision = failed(ladder, Failure(step, trouble="spike"), policy)[1]
    return after >= _SEVERAL and decision.action != "skip"


def _described(failures: tuple[Failure, ...], several: str) -> str:
    troubles = {failure.trouble for failure in failures}
    gave = [text for trouble, text in _GAVE.items() if trouble in troubles]
    return f"{several if failures[1:] else 'it'} gave {', or '.join(gave)}"


def _escalate(
    ladder: EscalationState,
    policy: Policy,
    trouble: str,
    restore: Literal["newest", "confirmed"],
    evidence: tuple[Failure, ...],
) -> tuple[EscalationState, Decision]:
    diverged = False
    if 2 * sum(f.blamed for f in evidence) > len(evidence):
        obstacle = "the data is to blame, which no rollback can mend"
    elif policy.max_rollbacks == 0:
        obstacle = "the policy allows no rollback"
    elif evidence and not ladder.succeeded:
        obstacle = "no step has ever succeeded"
    elif ladder.rollbacks >= policy.max_rollbacks:
        plural = "s" * (ladder.rollbacks > 1)
        obstacle = f"{ladder.rollbacks} rollback{plural} brought no lasting progress"
        diverged = True
    else:
        after = EscalationState(
            rollbacks=ladder.rollbacks + 1,
            succeeded=ladder.succeeded,
            lr_scale=ladder.lr_scale * policy.lr_factor,
            patience=ladder.patience * (_RELAPSE if ladder.raised else 1),
        )
        return after, Decision("rollback", trouble, restore)

    # Whoever goes on after a halt gets fresh budgets, and keeps the back-off.
    after = EscalationState(
        succeeded=ladder.succeeded, lr_scale=ladder.lr_scale, patience=ladder.patience
    )
    needed = restore if restore == "newest" else None
    return after, Decision("halt", f"{trouble}, and {obstacle}", needed, diverged)
