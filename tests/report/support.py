"""A run that diverges, and ways to read what the command gives."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import lastgood
from lastgood.cli.main import main
from lastgood.torch import Guard

HOSTILE = "<img src=x onerror=alert(1)></style></svg><script>alert(2)</script>$\\frac{$&amp;"


def diverge(folder):
    """Skips step 20. `HOSTILE` grows from step 130 and `late` from 170. Halts at step 205."""
    names = "calm", "late", HOSTILE
    model = torch.nn.ParameterDict({name: torch.ones(2, 2) for name in names})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    def step(index, x):
        optimizer.zero_grad()
        loss = x.log().sum()  # </pre><script>alert(3)</script>
        for name, since in zip(names, (999, 170, 130), strict=True):
            loss = loss - (index >= since) * model[name].square().sum() / 2
        loss.backward()
        optimizer.step()
        return loss

    policy = lastgood.Policy(max_rollbacks=0, spikes=False)
    with (
        pytest.raises(lastgood.TrainingHalted) as halt,
        Guard(folder, model, optimizer, policy=policy) as guard,
    ):
        guarded = guard.wrap(step)
        for index in range(300):
            guarded(index, torch.full((3,), -1.0 if index == 20 or index >= 200 else 2.0))
    return halt.value


def command(capsys, *arguments):
    """The exit status, stdout and stderr."""
    capsys.readouterr()
    return main(list(map(str, arguments))), *capsys.readouterr()


def status(capsys, *arguments):
    code, out, _ = command(capsys, "status", "--json", *arguments)
    return code, json.loads(out)


def report(capsys, *arguments):
    code, out, err = command(capsys, "report", *arguments)
    assert code == 0, err
    return Page(Path(out.strip()).read_text("utf-8"))


def only_run(folder):
    [run] = Path(folder).glob("run-*")
    return run


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.text, self.tags = html, "", set()
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data

    def lines(self, kind):
        """The points of each line of a kind in the charts. A smaller y is higher."""
        paths = re.findall(rf'<g class="{kind}">\s*<path d="([^"]*)"', self.html)
        points = (re.findall(r"[ML] (\S+) (\S+)", path) for path in paths)
        return [[(float(x), float(y)) for x, y in line] for line in points]
