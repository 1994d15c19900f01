"""The escalation from skip to rollback to halt, on its own."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lastgood import Policy
from lastgood.recovery import escalation
from lastgood.recovery.escalation import EscalationState, Failure

KINDS = {"x": {}, "b": {"bad_data": True}, "u": {"undone": False}}
KINDS |= {"s": {"kind": "spike"}, "c": {"kind": "collapse"}}

policies = st.builds(
    Policy,
    max_skips=st.integers(0, 12),
    max_skip_rate=st.floats(0, 1),
    max_rollbacks=st.integers(0, 4),
    lr_factor=st.floats(0.01, 1),
)
stretches = st.one_of(
    st.integers(1, 350).map(".".__mul__), st.text(".xxbusc", min_size=1, max_size=30)
)
histories = st.lists(stretches, max_size=10).map("".join)


def climb(history, policy):
    """Yields (step, decision, state) for each step. "." is healthy; see KINDS for the rest."""
    state = EscalationState()
    for step, mark in enumerate(history):
        decision = None
        if mark == ".":
            state = escalation.after_success(state)
        else:
            state, decision = escalation.after_failure(state, Failure(step, **KINDS[mark]), policy)
        yield step, decision, state


def initials(history, **policy):
    return "".join(d.action[0] if d else "." for _, d, _ in climb(history, Policy(**policy)))


@pytest.mark.parametrize(
    ("history", "expected", "policy"),
    [
        (".xxxxx.xxxxx.", ".sssss.sssss.", {}),
        (".xxxxxx.", ".sssssr.", {}),
        ("." + "x" * 24, "." + "sssssr" * 3 + "sssssh", {}),
        ("xxxxxx", "sssssh", {}),
        (".bbbbbb", ".sssssh", {}),
        (".bxxxxx", ".sssssr", {}),
        (".u", ".r", {}),
        (".sxsxsx", ".sssssr", {}),
        (".c.c.c.c", ".r.r.r.h", {}),
        (".u", ".h", {"max_rollbacks": 0}),
        (".x" * 31, ".s" * 30 + ".r", {}),
        (".b" * 31, ".s" * 30 + ".h", {}),
        (".x" * 30, ".s" * 29 + ".r", {"max_skip_rate": 0.29}),
        ("...x" * 200, "...s" * 200, {}),
        (".x" + "." * 299 + "x", ".r" + "." * 299 + "h", {"max_skips": 0, "max_rollbacks": 1}),
        (".x" + "." * 300 + "x", ".r" + "." * 300 + "r", {"max_skips": 0, "max_rollbacks": 1}),
        (".xx.xx", ".sh.sh", {"max_skips": 1, "max_rollbacks": 0}),
    ],
    ids=lambda value: str(value)[:16],
)
def test_by_hand(history, expected, policy):
    assert initials(history, **policy) == expected


@given(histories, policies)
def test_it_is_never_silent(history, policy):
    """Each decision names its cause, and brings back a snapshot exactly where one is needed."""
    causes = {"x": "NaN or Inf", "b": "NaN or Inf", "s": "huge values"}
    causes |= {"u": "could not be undone", "c": "has collapsed"}
    for step, decision, _ in climb(history, policy):
        if decision:
            mark = history[step]
            assert causes[mark] in decision.reason
            assert decision.action != "skip" or mark in "xbs"
            rolled_back = "confirmed" if decision.action == "rollback" else None
            assert decision.restore == ("newest" if mark == "u" else rolled_back)


@given(histories, policies)
def test_whatever_went_before_endless_failure_ends_in_a_halt(history, policy):
    bound = (policy.max_skips + 1) * (policy.max_rollbacks + 1)
    ending = list(climb(history + "x" * bound, policy))[len(history) :]
    assert any(decision.action == "halt" for _, decision, _ in ending)


@given(histories, policies)
def test_without_lasting_progress_rollbacks_run_out(history, policy):
    rollbacks = healthy = 0
    for _, decision, _ in climb(history, policy):
        healthy += decision is None
        if healthy >= escalation.LASTING_PROGRESS or (decision and decision.action == "halt"):
            rollbacks = 0
        if decision and decision.action == "rollback":
            rollbacks, healthy = rollbacks + 1, 0
        assert rollbacks <= policy.max_rollbacks


@given(histories, policies)
def test_skips_stay_within_the_policy_and_only_rollbacks_lower_the_rate(history, policy):
    skips, streak, scale = [], 0, 1.0
    for step, decision, state in climb(history, policy):
        action = decision and decision.action
        streak = streak + 1 if action == "skip" else 0
        skips = [] if action in ("rollback", "halt") else skips + [step] * (action == "skip")
        scale *= policy.lr_factor if action == "rollback" else 1
        assert streak <= policy.max_skips
        assert sum(s > step - 100 for s in skips) <= 100 * policy.max_skip_rate + 1e-6
        assert state.lr_scale in ((scale,) if action else (scale, min(2 * scale, 1)))
        scale = state.lr_scale
        assert len(state.recent_failures) <= 100


def test_the_rate_recovers_and_waits_longer_after_a_relapse():
    history = ".x" + "." * 1500 + "x" + "." * 12500
    scales = [state.lr_scale for _, _, state in climb(history, Policy(max_skips=0))]
    changes = {step: scale for step, scale in enumerate(scales[1:], 1) if scale != scales[step - 1]}
    assert changes == {1: 0.25, 1001: 0.5, 1502: 0.125, 5502: 0.25, 9502: 0.5, 13502: 1}


@given(histories, policies, st.integers(1, 400))
def test_healthy_steps_may_come_in_batches(history, policy, count):
    *_, (_, _, before) = climb(history + "x", policy)
    *_, (_, _, one_by_one) = climb(history + "x" + "." * count, policy)
    assert escalation.after_success(before, count) == one_by_one


@given(histories)
def test_the_halting_policy_stops_at_every_bad_step(history):
    assert {d.action for _, d, _ in climb(history, Policy.halt()) if d} <= {"halt"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_skips", -1),
        ("max_skips", 1.5),
        ("max_rollbacks", True),
        ("max_skip_rate", 30),
        ("max_skip_rate", float("nan")),
        ("lr_factor", 0),
        ("spikes", "yes"),
        ("snapshot_bytes", -1),
        ("lr_factor", "0.5"),
    ],
)
def test_a_bad_policy_names_its_field(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Policy(**{name: value})


def test_a_policy_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Policy().max_skips = 9
