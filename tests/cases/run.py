"""Runs a case: a module whose `build()` gives a small training run, and whose `EXPECT` its answer.

`EXPECT` is None for a healthy run. A line that ends in `# culprit` is the one to show.
"""

import importlib
import re
from pathlib import Path

import pytest

import lastgood

FOLDER = Path(__file__).parent


def cases(framework):
    return sorted(f"{framework}.{path.stem}" for path in (FOLDER / framework).glob("*.py"))


def check(name, train, folder):
    if "from transformers" in (FOLDER / f"{name.replace('.', '/')}.py").read_text():
        pytest.importorskip("transformers")
    case = importlib.import_module(f"tests.cases.{name}")
    if case.EXPECT is None:
        train(case, folder)
        assert lastgood.incidents(folder) == []
        return
    with pytest.raises(lastgood.TrainingHalted) as halt:
        train(case, folder)
    print(halt.value)
    expect, incident = dict(case.EXPECT), halt.value.incident
    origin = incident.origin
    assert [incident] == lastgood.incidents(folder)
    assert incident.step == expect["step"] and origin.phase in expect["phase"].split(" or ")
    assert incident.diagnosis is None and halt.value.checkpoint

    words = re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", origin.op or "").lower())
    assert not expect["ops"] or any(f"_{op}_" in f"_{'_'.join(words)}_" for op in expect["ops"])
    for number, text in enumerate(Path(case.__file__).read_text().splitlines(), 1):
        if text.endswith("# culprit"):
            assert (origin.file, origin.line, origin.source) == (
                case.__file__,
                number,
                text.strip(),
            )
    assert expect["rows"] is None or list(origin.rows) == expect["rows"]
    assert expect.get("library", "") in (origin.library_file or "")
    for field in {"iteration", "site", "module", "blame"} & expect.keys():
        assert getattr(origin, field) == expect[field]
    assert re.search(expect.get("hint", "."), origin.hint)
