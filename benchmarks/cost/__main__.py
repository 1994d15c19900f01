"""What the guard and its peers add to a healthy step, on a GPU if there is one.

python -m benchmarks.cost {plain,lightning,flax,donating} [--models END,END] [--variants END,END]
python -m benchmarks.cost scan

The variants take turns in one process. A ratio is of total times, so snapshots and saves count.
Peak memory is that of another process, which runs the variant alone until all snapshots are held.
"""

import argparse
import importlib
import logging
import os
import re
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

from benchmarks.cost import passes, turns

SLOW = ("detect_anomaly", "checkify")
WITH_PEAK = ("unguarded", "lastgood", "arc-training")


def load(setting):
    framework = "flax" if setting in ("flax", "donating") else "torch"
    return importlib.import_module(f"benchmarks.cost.with_{framework}")


def applies(variant, setting, model):
    if model.endswith("scaler"):
        return variant in ("unguarded", "the same again", "lastgood")
    if variant.endswith("late") and setting in ("plain", "lightning"):
        return "fused" in model or model == "150 tensors"
    return variant != "stabilityguard" or setting == "plain"


def peak(setting, model, variant):
    command = [sys.executable, "-m", "benchmarks.cost", setting, "--alone", model, variant]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout.splitlines()[-1]


def alone(setting, model, variant):
    module = load(setting)
    turns.warmed(partial(getattr(module, setting), variant, module.MODELS[model]))
    # Unlike ru_maxrss, this peak does not start from the parent's.
    host = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024
    device = module.device_peak()
    print(f"{host}, and {device // 2**20} on the device" if device else host)


def steps(setting, model, variants, seconds, fewest, memory):
    module = load(setting)
    makers = [partial(getattr(module, setting), v, module.MODELS[model]) for v in variants]
    seldom = [i for i, v in enumerate(variants) if v in SLOW]
    found = turns.timed(makers, seconds, seldom, fewest=fewest)
    print(f"\n{setting}, {model}")
    print("| variant | steps | ms a step | ratio (spread) | outside | peak MB |")
    for index, variant in enumerate(variants):
        megabytes = peak(setting, model, variant) if memory and variant in WITH_PEAK else ""
        milliseconds, ratio = 1000 * turns.pace(found, index), turns.ratio(found, index)
        outside = turns.ratio(found, index, outside=True) if passes.enabled else ""
        cells = variant, int(found[:, index, 1].sum()), f"{milliseconds:.4g}", ratio, outside
        print("", *cells, megabytes, "", sep=" | ", flush=True)


def scan(seconds):
    def repeating(call):
        return lambda: lambda times: [call() for _ in range(times)]

    large, small = [(512, 512)] * 96, [(32, 32)] * 1000
    cases = [(large, "float32"), (large, "bfloat16"), (large, "float16"), (small, "float32")]
    print("| tensors | ratio to one read in PyTorch | in JAX | back to back: PyTorch | JAX |")
    for shapes, dtype in cases:
        pairs = [load(setting).scans(shapes, dtype) for setting in ("plain", "flax")]
        cells = [
            turns.ratio(turns.timed(map(repeating, pair), seconds, shortest=shortest), 1)
            for shortest in (0, 0.05)
            for pair in pairs
        ]
        print(f"| {len(shapes)} of {shapes[0]}, {dtype} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=["plain", "lightning", "flax", "donating", "scan"])
    parser.add_argument("--models", default="transformer,ResNet-18,MLP", help="ends of their names")
    parser.add_argument("--variants", default="", help="ends of the names of those to run")
    parser.add_argument("--seconds", type=float, default=30, help="for each variant of each model")
    parser.add_argument("--turns", type=int, default=turns.FEWEST, help="the fewest, however slow")
    parser.add_argument("--memory", action="store_true", help="also measure peak memory")
    parser.add_argument("--outside", action="store_true", help="also time outside of the passes")
    parser.add_argument("--alone", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    passes.enabled = given.outside
    logging.disable()
    warnings.simplefilter("ignore")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    module = load(given.setting)
    if given.setting == "scan":
        scan(given.seconds / 60)
    elif given.alone:
        alone(given.setting, *given.alone)
    else:
        ends = ("unguarded", *given.variants.split(","))
        variants = [variant for variant in module.VARIANTS if variant.endswith(ends)]
        for model in module.MODELS:
            if model.endswith(tuple(given.models.split(","))):
                chosen = [v for v in variants if applies(v, given.setting, model)]
                steps(given.setting, model, chosen, given.seconds, given.turns, given.memory)
    sys.stdout.flush()
    os._exit(0)  # the Trainers are still waiting for their next turn


main()
