"""Skip, roll back or halt: one pure state machine for every framework."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lastgood.core.policy import Policy

WINDOW = 100  # attempts over which the skip rate is taken
LASTING = 300  # healthy steps after a rollback that refill the budget of rollbacks
_ONE = "it gave NaN or Inf"


class Failure(NamedTuple):
    """The verdict on a bad step.

    Attributes:
        step: The attempt's index.
        blamed: Its batch held NaN or Inf where the healthy batches did not.
        undone: The state from before the step is back, and finite.
    """

    step: int
    blamed: bool = False
    undone: bool = True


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


class Ladder(NamedTuple):
    """All that the ladder remembers."""

    streak: int = 0
    recent: tuple[Failure, ...] = ()
    rollbacks: int = 0
    healthy_since_rollback: int = 0
    succeeded: bool = False
    lr_scale: float = 1.0


def passed(ladder: Ladder, steps: int = 1) -> Ladder:
    """The ladder after one or more healthy steps in a row."""
    healthy = ladder.healthy_since_rollback + steps
    rollbacks = 0 if healthy >= LASTING else ladder.rollbacks
    return Ladder(0, ladder.recent, rollbacks, healthy, True, ladder.lr_scale)


def failed(ladder: Ladder, failure: Failure, policy: Policy) -> tuple[Ladder, Decision]:
    """The ladder after a bad step, and what to do about that step."""
    recent = (*(f for f in ladder.recent if f.step > failure.step - WINDOW), failure)
    ladder = ladder._replace(streak=ladder.streak + 1, recent=recent)

    if not failure.undone:
        return _escalate(ladder, policy, "the step could not be undone", "newest", ())
    if ladder.streak > policy.max_skips:
        trouble = f"{ladder.streak} steps in a row gave NaN or Inf" if ladder.streak > 1 else _ONE
        return _escalate(ladder, policy, trouble, "confirmed", recent[-ladder.streak :])
    # Rounded, because 100 * 0.29 is just under 29.
    if len(recent) > round(WINDOW * policy.max_skip_rate, 6):
        trouble = (
            f"{len(recent)} of the last {WINDOW} steps gave NaN or Inf" if recent[1:] else _ONE
        )
        return _escalate(ladder, policy, trouble, "confirmed", recent)
    return ladder, Decision("skip", _ONE)


def _escalate(
    ladder: Ladder,
    policy: Policy,
    trouble: str,
    restore: Literal["newest", "confirmed"],
    evidence: tuple[Failure, ...],
) -> tuple[Ladder, Decision]:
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
        after = Ladder(
            rollbacks=ladder.rollbacks + 1,
            succeeded=ladder.succeeded,
            lr_scale=ladder.lr_scale * policy.lr_factor,
        )
        return after, Decision("rollback", trouble, restore)

    # Whoever goes on after a halt gets fresh budgets, and keeps the back-off.
    after = Ladder(succeeded=ladder.succeeded, lr_scale=ladder.lr_scale)
    needed = restore if restore == "newest" else None
    return after, Decision("halt", f"{trouble}, and {obstacle}", needed, diverged)
