"""Which snapshots and checkpoints are kept, and which one a rollback takes."""

import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lastgood.recovery import retention
from lastgood.recovery.retention import Ancestor
from lastgood.recovery.snapshots import INTERVAL, MAX_SNAPSHOTS, Snapshot, SnapshotPool


class State:
    pass


def pool_after(steps, doubt_from=10**9, alive=None):
    """The pool of a run in which the loss gave cause for doubt from one step on."""

    def snapshot(step):
        state = State()
        if alive is not None:
            alive.add(state)
            assert len(alive) <= MAX_SNAPSHOTS
        return Snapshot(step, step, state)

    pool = SnapshotPool([snapshot(0)])
    for step in range(INTERVAL, steps + 1, INTERVAL):
        pool.confirm(min(step, doubt_from))
        pool.make_room()
        pool.add(snapshot(step))
    return pool


@pytest.mark.parametrize(
    ("steps", "doubt_from", "first", "second"),
    [
        (0, 10**9, 0, 0),
        (100, 10**9, 0, 0),
        (150, 10**9, 50, 0),
        (1000, 10**9, 900, 800),
        (1000, 420, 300, 200),
    ],
)
def test_a_rollback_takes_the_confirmed_snapshot_and_then_an_older_one(
    steps, doubt_from, first, second
):
    pool = pool_after(steps, doubt_from)
    assert pool.newest.step == steps
    assert [pool.fall_back().step for _ in range(3)] == [first, second, second]
    assert pool.newest.step == second


@given(st.integers(0, 2000), st.integers(0, 2000))
def test_no_more_than_four_are_ever_held(steps, doubt_from):
    alive = weakref.WeakSet()
    pool = pool_after(steps, doubt_from, alive)
    assert pool.newest.state in alive


@pytest.mark.parametrize(("sound_steps", "next_try"), [(949, 800), (950, 900)])
def test_a_snapshot_that_led_to_a_good_loss_is_tried_again(sound_steps, next_try):
    pool = pool_after(1000)
    pool.fall_back()
    pool.allow_retry(sound_steps)
    assert pool.fall_back().step == next_try


def test_the_spare_stands_in_for_a_snapshot_that_cannot_be_restored():
    pool = pool_after(100)
    spare = pool.newest
    assert pool.discard(pool.fall_back(), spare)
    assert pool.fall_back() is spare
    assert not pool.discard(spare, spare)


@pytest.mark.parametrize(
    ("steps", "keep", "kept"),
    [
        ([10, 20, 30, 40, 50], 1, [10, 50]),
        ([10, 20, 30, 40, 50], 3, [10, 30, 40, 50]),
        ([100, 200, 300, 400], 1, [300, 400]),
        ([100, 200, 300, 400], 3, [200, 300, 400]),
        ([10, 100, 110, 120, 130], 2, [10, 100, 130]),
    ],
)
def test_rotation_keeps_the_newest_the_confirmed_and_the_next_in_line(steps, keep, kept):
    """Each checkpoint's number is its count of healthy steps here."""
    lineage = retention.confirm([Ancestor(step, step) for step in steps], steps[-1])
    assert sorted(retention.survivors(steps[::-1], lineage, keep)) == kept


def test_a_checkpoint_that_was_rolled_back_from_is_not_protected():
    assert retention.survivors([4, 3, 2, 1], [Ancestor(2, 50), Ancestor(4, 50)], 1) == {4, 2}


@given(st.integers(1, 60), st.integers(1, 4))
def test_however_often_a_run_saves_a_confirmed_checkpoint_comes_and_stays(every, keep):
    lineage = []
    for step in range(every, 600, every):
        lineage = [*retention.confirm(lineage, step), Ancestor(step, step)]
        kept = retention.survivors([a.number for a in reversed(lineage)], lineage, keep)
        lineage = [ancestor for ancestor in lineage if ancestor.number in kept]
        assert len(lineage) <= keep + 1
        assert step < every + 100 or any(ancestor.confirmed for ancestor in lineage)
