"""`lastgood report`, and the page that a halt leaves."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import matplotlib
import numpy as np
import pytest

import lastgood
from lastgood.core.incident import Incident, Origin
from lastgood.core.stats import LOSS
from lastgood.storage import history, journal, runs
from lastgood.storage.history import Layers
from tests.report.support import Page, command, only_run, report
from tests.torch.support import pushed


@pytest.fixture
def run(tmp_path):
    """For histories that would take a real run too long."""
    made = runs.new(runs.locate(tmp_path))
    made.make()
    return made


def record(run, losses, first=0):
    history.append(run, [(first, [{LOSS: loss} for loss in losses])], [])


def halted(folder):
    with pytest.raises(lastgood.TrainingHalted) as halt, np.errstate(all="raise"):
        pushed(folder, [1.0, 0.0, -1.0], policy=lastgood.Policy.halt())
    return str(halt.value)


def test_a_halt_off_the_main_thread_leaves_a_page_and_the_settings_as_they_were(tmp_path):
    with matplotlib.rc_context({"text.usetex": True}), ThreadPoolExecutor() as pool:
        before = matplotlib.rcParams.copy()
        message = pool.submit(halted, tmp_path).result()
        assert dict.items(matplotlib.rcParams) == dict.items(before)
    path = only_run(tmp_path) / "report.html"
    assert f"  report   {path}\n" in message
    page = Page(path.read_text())
    assert "Halted at step 2" in page.text
    assert len(page.lines("curve")[0]) == 2


def test_a_page_that_cannot_be_written_does_not_mask_the_halt(tmp_path, said, capsys):
    pushed(tmp_path, [1.0])
    (only_run(tmp_path) / "report.html").mkdir()
    assert "report.html" not in halted(tmp_path)
    assert len(said("Could not write the report")) == 1
    code, _, err = command(capsys, "report", tmp_path)
    assert (code, "Choose another place with -o" in err) == (2, True)


def test_the_output_goes_where_it_is_told(run, tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    assert command(capsys, "report", tmp_path, "-o", tmp_path / "pipe")[0] == 2
    assert command(capsys, "report", tmp_path, "-o", tmp_path)[1] == f"{tmp_path / 'report.html'}\n"
    target = tmp_path / "new" / "a.html"
    found = json.loads(command(capsys, "report", tmp_path, "--json", "--output", target)[1])
    assert found == {"format": 1, "path": str(target), "run": str(run), "problems": []}
    assert "nothing to draw" in target.read_text()
    assert not run.entries()


def test_a_rollback_is_marked(tmp_path, capsys):
    pushed(tmp_path, [1.0] * 9 + [-1.0] * 6 + [1.0] * 3, diagnose=False)
    page = report(capsys, tmp_path)
    [(end, _), _], skips = page.lines("rollback")[0], page.lines("skip")[0]
    assert len({x for x, _ in skips}) == 5
    assert max(x for x, _ in page.lines("undone")[0]) == pytest.approx(end)
    assert "from step 14 to step 0" in page.text


def test_a_long_troubled_run_gives_a_small_page_that_keeps_a_lone_spike(run, capsys):
    losses = np.random.default_rng(0).uniform(1, 2, 200_000)
    losses[50_001] = 9
    record(run, losses)
    origins = [Origin("forward", "log", line=i if i % 2 else 0) for i in range(4000)]
    journal.append(run, [Incident(50 * i, "skip", origin=o) for i, o in enumerate(origins)])
    page = report(capsys, run)
    whole, _close_up = page.lines("curve")
    (left, _), (right, _) = whole[0], whole[-1]
    assert (min(whole, key=lambda p: p[1])[0] - left) / (right - left) == pytest.approx(0.25, 0.01)
    assert "2,000 skips" in page.text
    assert len(page.html) < 250_000


@pytest.mark.parametrize(
    "losses",
    [
        [1e-15, 1.0, 1e15, 3.0],
        [-1e20, 0.0, 1e-3, -5.0, 1e30],
        [-3.0, -1.0, -2.0],
        [1.7e308, -1.7e308, 5e-324],
        [0.0, 2.0, 1e9, 1e4],
    ],
)
def test_any_losses_are_drawn_in_their_order(losses, run, capsys):
    record(run, [*losses, float("nan")])
    [points] = report(capsys, run).lines("curve")
    assert list(np.argsort([-y for _, y in points])) == list(np.argsort(losses))


def test_a_repeated_attempt_is_replaced_and_a_damaged_line_named(run, capsys):
    record(run, [1.0, 9.0, 3.0])
    run.append("history.ndjson", b'{"format": 1, "first": 3, "columns": {"loss": ["x"]}}\n', False)
    record(run, [0.0], first=1)
    page = report(capsys, run)
    assert list(np.argsort([-y for _, y in page.lines("curve")[0]])) == [1, 0, 2]
    assert re.search(r"Line 2 of \S+history.ndjson is damaged", page.text)


def test_ordinary_learning_is_not_growth(run, capsys):
    steps = np.arange(9, 300, 10)
    settling = 5 * (2 - np.exp(-steps / 30))
    calm = {"weight": settling, "bias": steps / 1000, "zero": steps * 0.0, "flat": steps * 0 + 5.0}
    troubled = calm | {
        "overflowed": [*settling[:-1], np.inf],
        "jumped": settling * np.where(steps > 250, 1e6, 1),
        "crept": 5 * 1.01 ** np.maximum(steps - 199, 0),
    }
    history.append(run, [], [Layers(299, steps.tolist(), calm)])
    assert "no weight's norm grew" in report(capsys, run).text
    history.append(run, [], [Layers(299, steps.tolist(), troubled)])
    rows = re.findall(r"</span>(\w+)</code></td><td>(\d+)", report(capsys, run).html)
    assert rows == [("crept", "199"), ("jumped", "249"), ("overflowed", "289")]


def test_context_comes_only_from_a_file_that_is_unchanged(run, tmp_path, capsys):
    file = tmp_path / "model.py"
    file.write_text("above = 1\n    y = x.log()\nbelow = 2\n")
    origin = Origin("forward", "log", str(file), 2, "y = x.log()", chain=("made here", "then here"))
    gone = replace(origin, file="gone\udcff.py", source="z = 1")
    journal.append(run, [Incident(0, "skip", origin=origin), Incident(1, "skip", origin=gone)])
    texts = "above", "below", "y = x.log()", "z = 1", "then here"
    text = report(capsys, run).text
    assert [part in text for part in texts] == [True] * 5
    file.write_text("\n" + file.read_text())
    text = report(capsys, run).text
    assert [part in text for part in texts] == [False, False, True, True, True]
