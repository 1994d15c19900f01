"""Skip, roll back or halt: one pure state machine for every framework."""

from typing import Literal, NamedTuple

from lastgood.core.policy import Policy

SKIP_RATE_WINDOW = 100  # attempts over which the skip rate is taken
LASTING_PROGRESS = 300  # healthy steps after a rollback that refill the budget of rollbacks
# Healthy steps after which a lowered step size doubles. Never to recover ruins a run whose rate was
# not at fault, and a shorter wait brings more rollbacks: see `benchmarks.rescue recovery`.
RECOVERY_STEPS = 1000
_RELAPSE_FACTOR = 4  # on that wait, each time that a doubling is followed by a rollback
_SEVERAL_SPIKES = 3
_LATELY = 20  # attempts

FailureKind = Literal["nonfinite", "spike", "collapse"]
SnapshotChoice = Literal["newest", "confirmed", "best"]

_SYMPTOMS = {"nonfinite": "NaN or Inf", "spike": "huge values"}


class Failure(NamedTuple):
    """One bad step.

    Attributes:
        step: The attempt's index.
        bad_data: Its batch held NaN or Inf where the healthy batches did not.
        undone: The state from before the step is back, and finite.
        kind: A "collapse" is the fault of the steps before, so no skip can help.
        updaters: The optimizers whose update has failed, where there are several.
        repeat: Its data is that of a bad step just before, so it is no new evidence.
        back_off: False if a smaller step is known not to be the cure.
        to_best: Probes have shown that the best snapshot is the one to go back to.
    """

    step: int
    bad_data: bool = False
    undone: bool = True
    kind: FailureKind = "nonfinite"
    updaters: tuple[str, ...] = ()
    repeat: bool = False
    back_off: bool = True
    to_best: bool = False


class Decision(NamedTuple):
    """What to do about a bad step.

    Attributes:
        restore: Which snapshot must come back first, if any.
        diverged: A halt whose last finite state is probably doomed.
    """

    action: Literal["skip", "rollback", "halt"]
    reason: str
    restore: SnapshotChoice | None = None
    diverged: bool = False


class EscalationState(NamedTuple):
    """All that the state machine remembers.

    Attributes:
        recent_failures: Those within the skip rate's window, since the last rollback or halt.
        rollbacks: Since the last stretch of lasting progress.
        lr_scale: The factor on the weights' update.
        recovery_steps: The healthy steps after which `lr_scale` doubles.
        lr_was_raised: Whether `lr_scale` last went up.
        failed_updates: Each optimizer, once for every failed update since its last good one.
    """

    consecutive_failures: int = 0
    recent_failures: tuple[Failure, ...] = ()
    rollbacks: int = 0
    healthy_since_rollback: int = 0
    has_succeeded: bool = False
    lr_scale: float = 1.0
    recovery_steps: int = RECOVERY_STEPS
    lr_was_raised: bool = False
    failed_updates: tuple[str, ...] = ()


def after_success(
    state: EscalationState, steps: int = 1, updaters: tuple[str, ...] = ()
) -> EscalationState:
    """The state after one or more healthy steps in a row, in which `updaters` have stepped."""
    before = state.healthy_since_rollback
    healthy = before + steps
    doublings = healthy // state.recovery_steps - before // state.recovery_steps
    raising = state.lr_scale < 1 and doublings > 0
    failed = state.failed_updates
    return EscalationState(
        consecutive_failures=0,
        recent_failures=state.recent_failures,
        rollbacks=0 if healthy >= LASTING_PROGRESS else state.rollbacks,
        healthy_since_rollback=healthy,
        has_succeeded=True,
        lr_scale=min(1.0, state.lr_scale * 2**doublings) if raising else state.lr_scale,
        recovery_steps=state.recovery_steps,
        lr_was_raised=raising or state.lr_was_raised,
        failed_updates=tuple(name for name in failed if name not in updaters) if failed else (),
    )


def after_failure(
    state: EscalationState, failure: Failure, policy: Policy
) -> tuple[EscalationState, Decision]:
    """The state after a bad step, and what to do about that step."""
    if failure.repeat and failure.undone and policy.max_skips:
        return state, Decision("skip", "it gave NaN or Inf, on the same data as a step before it")
    recent = (*_in_window(state, failure.step), failure)
    in_a_row = state.consecutive_failures + 1
    state = state._replace(
        consecutive_failures=in_a_row,
        recent_failures=recent,
        failed_updates=state.failed_updates + failure.updaters,
    )

    if not failure.undone:
        return _escalate(state, policy, "the step could not be undone", failure, ())
    if failure.kind == "collapse":
        return _escalate(state, policy, "the run has collapsed", failure, ())
    if in_a_row > policy.max_skips:
        streak = recent[-in_a_row:]
        trouble = _describe(streak, f"{in_a_row} steps in a row")
        return _escalate(state, policy, trouble, failure, streak)
    for name in failure.updaters:
        count = state.failed_updates.count(name)
        if count > policy.max_skips:
            trouble = f"{count} updates in a row by {name} gave {_SYMPTOMS[failure.kind]}"
            return _escalate(state, policy, trouble, failure, (failure,))
    # Rounded, because 100 * 0.29 is just under 29.
    if len(recent) > round(SKIP_RATE_WINDOW * policy.max_skip_rate, 6):
        trouble = _describe(recent, f"{len(recent)} of the last {SKIP_RATE_WINDOW} steps")
        return _escalate(state, policy, trouble, failure, recent)
    return state, Decision("skip", _describe(recent[-1:], "it"))


def steps_until_lr_change(state: EscalationState) -> int | None:
    """The healthy steps until a lowered step size doubles. None if it is not lowered."""
    if state.lr_scale == 1:
        return None
    return state.recovery_steps - state.healthy_since_rollback % state.recovery_steps


def spikes_have_lasted(state: EscalationState, step: int, policy: Policy) -> bool:
    """Whether a spike at `step` would be one too many to skip, and follows several others."""
    earlier_spikes = sum(failure.kind == "spike" for failure in _in_window(state, step))
    _, decision = after_failure(state, Failure(step, kind="spike"), policy)
    return earlier_spikes >= _SEVERAL_SPIKES and decision.action != "skip"


def are_piling_up(state: EscalationState, step: int) -> bool:
    """Whether several of the last few steps have failed, a spike among them, on sound data."""
    failures = [f for f in state.recent_failures if f.step >= step - _LATELY and not f.bad_data]
    return len(failures) > 1 and any(failure.kind == "spike" for failure in failures)


def _in_window(state: EscalationState, step: int) -> list[Failure]:
    return [failure for failure in state.recent_failures if failure.step > step - SKIP_RATE_WINDOW]


def _describe(failures: tuple[Failure, ...], several: str) -> str:
    kinds = {failure.kind for failure in failures}
    symptoms = [text for kind, text in _SYMPTOMS.items() if kind in kinds]
    return f"{several if len(failures) > 1 else 'it'} gave {', or '.join(symptoms)}"


def _escalate(
    state: EscalationState,
    policy: Policy,
    trouble: str,
    failure: Failure,
    evidence: tuple[Failure, ...],
) -> tuple[EscalationState, Decision]:
    """Rolls back, or halts if something stands in the way of that."""
    restore: SnapshotChoice = "best" if failure.to_best else "confirmed"
    restore = restore if failure.undone or failure.to_best else "newest"
    diverged = False
    if 2 * sum(failure.bad_data for failure in evidence) > len(evidence):
        obstacle = "the data is to blame, which no rollback can mend"
    elif policy.max_rollbacks == 0:
        obstacle = "the policy allows no rollback"
    elif evidence and not state.has_succeeded:
        obstacle = "no step has ever succeeded"
    elif state.rollbacks >= policy.max_rollbacks:
        plural = "s" if state.rollbacks > 1 else ""
        obstacle = f"{state.rollbacks} rollback{plural} brought no lasting progress"
        diverged = True
    else:
        after = EscalationState(
            rollbacks=state.rollbacks + 1,
            has_succeeded=state.has_succeeded,
            lr_scale=state.lr_scale * (policy.lr_factor if failure.back_off else 1),
            recovery_steps=state.recovery_steps * (_RELAPSE_FACTOR if state.lr_was_raised else 1),
        )
        return after, Decision("rollback", trouble, restore)

    # Whoever goes on after a halt gets fresh budgets, and keeps the back-off.
    after = EscalationState(
        has_succeeded=state.has_succeeded,
        lr_scale=state.lr_scale,
        recovery_steps=state.recovery_steps,
    )
    needed = None if failure.undone else restore
    return after, Decision("halt", f"{trouble}, and {obstacle}", needed, diverged)
