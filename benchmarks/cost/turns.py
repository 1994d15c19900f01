"""Times variants that take turns in one process."""

import time
from unittest import mock

import numpy as np

from benchmarks.cost import passes
from lastgood.recovery import snapshots
from lastgood.runtime import history_writer, rest, save_schedule
from lastgood.storage import runs

FEWEST = 12  # turns


def warmed(make):
    """Compiled, and with all snapshots held: their memory is allocated only once in a run."""
    with mock.patch.multiple(snapshots, INTERVAL=1, CONFIRM_STEPS=2, FALLBACK_GAP=4):
        run = make()
        run(10)  # to the end of a block
    run(1)
    return run


class Variant:
    """`make()` gives a function that runs a number of steps."""

    def __init__(self, make):
        self._spent, self._began = 0.0, None
        self._become_the_clock()
        self._run = warmed(make)

    def _become_the_clock(self):
        save_schedule.time = history_writer.time = rest.time = self

    def monotonic(self):
        """Saves are timed by the variant's own turns, as if it ran alone."""
        return self._spent + (time.perf_counter() - self._began if self._began else 0)

    def turn(self, steps):
        """The seconds, the steps, and the seconds outside of the passes.

        It goes on through a save, which would slow the others.
        """
        passes.seconds = 0.0
        self._become_the_clock()
        self._began, done = time.perf_counter(), 0
        while not done or any(thread.is_alive() for thread in list(runs.saving)):
            self._run(steps)
            done += steps
        seconds = time.perf_counter() - self._began
        self._spent += seconds
        return seconds, done, seconds - passes.seconds


def timed(makers, seconds, seldom=(), shortest=0.1, fewest=FEWEST):
    """For each turn and variant, what `turn` gives. The first one gets about `seconds`.

    The variants at `seldom` take only every fifth turn. A turn lasts `shortest` seconds or more.
    """
    variants, steps = [Variant(make) for make in makers], 1
    while (length := variants[0].turn(steps)[0]) < shortest:
        steps *= 2
    order, turns = np.random.default_rng(0), max(fewest, round(seconds / length))
    found = np.zeros((turns, len(variants), 3))
    for turn in range(turns):
        for index in order.permutation(len(variants)):
            if turn % 5 == 0 or index not in seldom:
                found[turn, index] = variants[index].turn(steps)
    return found


def pace(found, index, column=0):
    """Seconds a step."""
    totals = found[..., index, :].sum(-2)
    return totals[..., column] / totals[..., 1]


def ratio(found, index, outside=False):
    """To the first variant, with the range that holds 90% of resamplings of the turns."""

    def of(turns):
        column = 2 * outside
        return 1 + (pace(turns, index, column) - pace(turns, 0, column)) / pace(turns, 0)

    found = found[found[:, index, 1] > 0]
    drawn = found[np.random.default_rng(0).integers(len(found), size=(1000, len(found)))]
    low, high = np.percentile(of(drawn), [5, 95])
    return f"{of(found):.3f} ({low:.3f} to {high:.3f})"
