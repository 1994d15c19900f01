"""Times `lastgood status` and `lastgood report` on a long run with many incidents.

python -m benchmarks.report [STEPS] [INCIDENTS] [FOLDER]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from lastgood.core.incident import BadTensor, Incident, Origin
from lastgood.core.stats import GRADIENT_NORM, LOSS
from lastgood.storage import history, journal, runs

_STRETCH = 20_000


def invent(folder, steps, incidents):
    run, rng = runs.new(runs.locate(folder)), np.random.default_rng(0)
    losses = 5 / np.log(np.arange(steps) + 3) * rng.lognormal(0, 0.1, steps)
    losses[steps // 3] = 1e4
    for first in range(0, steps, _STRETCH):
        sizes = [{LOSS: loss, GRADIENT_NORM: loss**2} for loss in losses[first : first + _STRETCH]]
        history.append(run, [(first, sizes)], [])
    bad = (BadTensor("loss", (), "float32", 1, 0),)
    origins = [Origin("forward", "log", "model.py", line, "y = x.log()") for line in range(1, 4)]
    at = sorted(rng.choice(steps, incidents, replace=False).tolist())
    skips = [Incident(step, "skip", tensors=bad, origin=origins[step % 3]) for step in at]
    journal.append(run, [*skips, Incident(steps, "halt", tensors=bad, reason="it gave NaN")])
    return run


def seconds(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "lastgood", *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def main(steps=1_000_000, incidents=5000, folder=None):
    with tempfile.TemporaryDirectory() as temp:
        for name, size in {"short": (1000, 5), "long": (int(steps), int(incidents))}.items():
            run = invent(Path(folder or temp, name), *size)
            print(f"{size[0]:,} steps and {size[1]:,} incidents, the median of 5:")
            for command in ("status", "report"):
                median = statistics.median(seconds(command, str(run)) for _ in range(5))
                print(f"  {command}  {median:.2f} s")
            print(f"  page    {run.size('report.html') / 1000:.0f} kB")


if __name__ == "__main__":
    main(*sys.argv[1:])
