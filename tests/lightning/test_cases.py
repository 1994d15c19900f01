"""Small failing runs, each with its right answer."""

import pytest

from lastgood import Policy
from lastgood.lightning import LastGood
from tests.cases.run import cases, check
from tests.lightning.support import fit


def train(case, folder):
    guard = LastGood(folder, policy=Policy.halt())
    fit(*case.build(), guard, **getattr(case, "TRAINER", {}))


@pytest.mark.slow
@pytest.mark.parametrize("name", cases("for_lightning"))
def test_the_origin_is_right(name, tmp_path):
    check(name, train, tmp_path)
