"""What counts as corrupt, and when a batch is to blame."""

from math import inf, nan
from types import SimpleNamespace

import numpy as np
import pytest

from lastgood.detection.bad_data import BadDataDetector
from lastgood.detection.finite import FiniteChecker, ShardRegion, Suspect


def suspect(name, values, shard=None):
    return Suspect(name, "float64", np.array(values), shard)


def counts(bad):
    return [(tensor.name, tensor.nan_count, tensor.inf_count) for tensor in bad]


@pytest.fixture
def checker():
    made = FiniteChecker(("cache.*",))
    made.allow_infinities([suspect("net.mask", [0.0, -inf, 0.0])])
    made.note_live_shapes([("net.mask", (3,)), ("net.scale", ())])
    return made


@pytest.mark.parametrize(
    ("name", "values", "found"),
    [
        ("net.mask", [5.0, -inf, 0.0], []),
        ("net.mask", [0.0, inf, 0.0], [("net.mask", 0, 1)]),
        ("net.mask", [-inf, -inf, nan], [("net.mask", 1, 1)]),
        ("net.mask", [0.0, -inf], [("net.mask", 0, 1)]),
        ("other", [0.0, -inf, 0.0], [("other", 0, 1)]),
        ("other", [complex(inf, nan), complex(0, inf)], [("other", 1, 1)]),
        ("cache.keys", [nan], []),
    ],
)
def test_only_the_infinities_of_the_start_are_allowed(checker, name, values, found):
    assert counts(checker.find_bad([suspect(name, values)])) == found


def test_shards_are_judged_in_their_places_and_counted_together(checker):
    first, rest = ShardRegion((3,), (slice(0, 1),)), ShardRegion((3,), (slice(1, 3),))
    shards = [suspect("net.mask", [nan], first), suspect("net.mask", [-inf, nan], rest)]
    assert counts(checker.find_bad(shards)) == [("net.mask", 2, 0)]


@pytest.mark.parametrize(
    ("name", "values", "refused"),
    [
        ("model.net.mask", [0.0, -inf, 0.0], False),
        ("model.net.mask", [-inf, -inf, 0.0], True),
        ("scheduler.best", inf, False),
        ("scheduler.best", nan, True),
        ("model.net.scale", inf, True),
    ],
)
def test_a_users_save_may_have_other_prefixes_and_infinite_scores(checker, name, values, refused):
    assert bool(checker.find_bad_in_save([suspect(name, values)])) == refused


def batch(*nonfinite, nbytes=8):
    return SimpleNamespace(nonfinite=lambda: frozenset(nonfinite), nbytes=lambda: nbytes)


@pytest.mark.parametrize("nbytes", [8, 2**30])
def test_a_batch_is_at_fault_only_where_healthy_ones_were_finite(nbytes):
    detector = BadDataDetector()
    for healthy in (batch("labels", nbytes=nbytes), batch(), batch()):
        detector.add_healthy(healthy)
    verdicts = [detector.is_at_fault(batch(*names)) for names in ([], ["labels"], ["x"])]
    assert verdicts == [False, False, True]


def test_an_unreadable_batch_proves_nothing():
    detector = BadDataDetector()
    detector.add_healthy(object())
    assert (detector.is_at_fault(object()), detector.is_at_fault(batch("x"))) == (False, True)
