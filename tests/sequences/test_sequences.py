"""Seeded sequences of faults, kills, signals, rival jobs and restarts. `make soak` runs 2,000."""

import logging
import os
import shutil

import pytest

from tests.sequences.director import Director
from tests.sequences.front_ends import in_flax, in_lightning, in_torch

FRONT_ENDS = [in_torch, in_lightning, in_torch, in_flax, in_torch]
COUNT = int(os.environ.get("SEQUENCES", 20))
EXPECTED = ("Could not save a checkpoint", "Rolled back")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You're resuming")]


@pytest.mark.parametrize("seed", range(COUNT))
def test_no_sequence_loses_or_repeats_an_attempt(seed, tmp_path, caplog, said):
    director = Director(seed, tmp_path)
    try:
        director.play(FRONT_ENDS[seed % len(FRONT_ENDS)])
    finally:
        print(director.base.name, director.has_lease, director.options, *director.log, sep="\n")
    errors = [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]
    errors = [message for message in errors if "nother run has taken over" not in message]
    assert [message for message in errors if not message.startswith(EXPECTED)] == []
    assert not said("damaged")
    shutil.rmtree(tmp_path)
