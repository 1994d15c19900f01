"""What the default policy rescues, and what it leaves alone.

python -m benchmarks.rescue {diverging,healthy,unseen,recovery} {lightning,flax}
"""

import argparse
import importlib
import logging
import os
import tempfile
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np

import lastgood
from benchmarks.rescue import held_out, workloads
from lastgood.recovery.escalation import EscalationState

SKIP_ONLY = lastgood.Policy(max_skips=10**6, max_skip_rate=1, max_rollbacks=0, spikes=False)


def guarded(runner, workload, seed, **options):
    with tempfile.TemporaryDirectory() as folder:
        return runner.train(workload, seed, folder, **options), lastgood.incidents(folder)


def spread(scores):
    return f"{100 * np.mean(scores):.1f} ({100 * min(scores):.1f})"


def rollbacks(runs):
    return " ".join(str(sum(i.action == "rollback" for i in found)) for _, found in runs)


def diverging(runner, seeds, only, runs=workloads.DIVERGING):
    print("Test accuracy in %: the mean, and in brackets the worst seed.\n")
    print(f"| run | well tuned | no guard | skip only | {runner.PEER} | lastgood | rollbacks |")
    for name, workload in only(runs):
        found = [guarded(runner, workload, seed) for seed in seeds]
        columns = [
            [runner.train(replace(workload, **workload.tuned), seed) for seed in seeds],
            [runner.train(workload, seed) for seed in seeds],
            [guarded(runner, workload, seed, policy=SKIP_ONLY)[0] for seed in seeds],
            [runner.train(workload, seed, peer=True) for seed in seeds],
            [weights for weights, _ in found],
        ]
        cells = [spread([workload.score(weights) for weights in column]) for column in columns]
        print("|", " | ".join([name, *cells, rollbacks(found)]), "|", flush=True)


def healthy(runner, seeds, only, runs=workloads.HEALTHY):
    print("| run | steps | incidents |")
    steps = incidents = 0
    for name, workload in only(runs):
        found = [incident for seed in seeds for incident in guarded(runner, workload, seed)[1]]
        steps, incidents = steps + len(seeds) * workload.steps, incidents + len(found)
        reasons = "".join(f" {incident.step}: {incident.reason}." for incident in found[:3])
        print(f"| {name} | {len(seeds) * workload.steps} | {len(found)}{reasons} |", flush=True)
    print(f"| all | {steps} | {incidents} |")


def unseen(runner, seeds, only):
    diverging(runner, seeds, only, held_out.DIVERGING)
    healthy(runner, seeds, only, held_out.HEALTHY)


def recovery(runner, seeds, only):
    print("Test accuracy in %, and rollbacks, by the healthy steps before the step size doubles.\n")
    waits = {"never": 10**9, "200": 200, "1,000": 1000}
    print("| run |", " | ".join(waits), "|")
    for name, workload in only(workloads.LONG):
        cells = []
        for wait in waits.values():
            defaults = EscalationState()._replace(recovery_steps=wait)
            with mock.patch.object(EscalationState.__new__, "__defaults__", tuple(defaults)):
                runs = [guarded(runner, workload, seed) for seed in seeds]
            cells.append(f"{spread([workload.score(w) for w, _ in runs])}; {rollbacks(runs)}")
        print("|", " | ".join([name, *cells]), "|", flush=True)


def main():
    tables = {table.__name__: table for table in (diverging, healthy, unseen, recovery)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("framework", choices=["lightning", "flax"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of the names of the runs to make")
    given = parser.parse_args()

    os.environ.setdefault("OMP_NUM_THREADS", "1")
    runner = importlib.import_module(f"benchmarks.rescue.in_{given.framework}")
    logging.disable()
    warnings.simplefilter("ignore")
    tables[given.table](
        runner, range(given.seeds), lambda runs: [r for r in runs.items() if given.only in r[0]]
    )


main()
