"""What the guard and its peers add to a healthy step.

python -m benchmarks.cost {plain,lightning,flax,donating} [--model PART] [--variants PART,PART]
python -m benchmarks.cost scan

The variants take turns in one process. A ratio is of total times, so snapshots and saves count.
Its spread is the middle half of the ratios of single turns. Peak memory is the resident size of
another process, which runs the variant alone, with a snapshot at every step so that all are held.
"""

import argparse
import importlib
import logging
import os
import resource
import subprocess
import sys
import time
import warnings

import numpy as np

from lastgood.core import snapshots

# Turns, and steps in a turn.
PLANS = {"tiny MLP": (60, 200), "transformer, 10 times larger": (8, 1)}
PLAN, WARM_UP = (50, 1), 5
# These are far from the rest, and take only every fifth turn.
SELDOM = ("detect_anomaly", "checkify", "lastgood, late")


def load(setting):
    framework = "flax" if setting in ("flax", "donating") else "torch"
    return importlib.import_module(f"benchmarks.cost.with_{framework}")


def timed(runs, turns, seldom=()):
    seconds, order = np.full((turns, len(runs)), np.nan), np.random.default_rng(0)
    for turn in range(turns):
        for index in order.permutation(len(runs)):
            if index in seldom and turn % 5:
                continue
            began = time.perf_counter()
            runs[index]()
            seconds[turn, index] = time.perf_counter() - began
    return seconds


def ratio(seconds, index):
    seconds = seconds[~np.isnan(seconds[:, index])]
    low, high = np.percentile(seconds[:, index] / seconds[:, 0], [25, 75])
    return f"{seconds[:, index].sum() / seconds[:, 0].sum():.3f} ({low:.2f} to {high:.2f})"


def peak(setting, model, variant):
    command = [sys.executable, "-m", "benchmarks.cost", setting, "--alone", model, variant]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]


def steps(setting, model, variants, memory):
    module, (turns, each) = load(setting), PLANS.get(model, PLAN)
    runs = [getattr(module, setting)(variant, module.MODELS[model]) for variant in variants]
    for run in runs:
        run(WARM_UP)
    seldom = [index for index, variant in enumerate(variants) if variant in SELDOM]
    seconds = timed([lambda run=run: run(each) for run in runs], turns, seldom)
    print(f"\n{setting}, {model}\n| variant | ms a step | ratio (spread) | peak MB |")
    for index, variant in enumerate(variants):
        megabytes = peak(setting, model, variant) if memory else ""
        milliseconds = 1000 * np.nanmean(seconds[:, index]) / each
        print(
            f"| {variant} | {milliseconds:.4g} | {ratio(seconds, index)} | {megabytes} |",
            flush=True,
        )


def scan():
    large, small = [(512, 512)] * 96, [(32, 32)] * 1000
    cases = [(large, "float32"), (large, "bfloat16"), (large, "float16"), (small, "float32")]
    print("| tensors | ratio to one read in PyTorch | in JAX |")
    for shapes, dtype in cases:
        pairs = [load(setting).scans(shapes, dtype) for setting in ("plain", "flax")]
        cells = [ratio(timed(pair, 105)[5:], 1) for pair in pairs]
        print(f"| {len(shapes)} of {shapes[0]}, {dtype} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=["plain", "lightning", "flax", "donating", "scan"])
    parser.add_argument("--model", help="the end of a model's name")
    parser.add_argument("--variants", default="", help="ends of the names of those to run")
    parser.add_argument("--memory", action="store_true", help="also measure peak memory")
    parser.add_argument("--alone", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")

    module = load(given.setting)
    if given.setting == "scan":
        scan()
    elif given.alone:
        model, variant = given.alone
        snapshots.EVERY, snapshots.CONFIRM, snapshots.DEPTH = 1, 2, 4
        getattr(module, given.setting)(variant, module.MODELS[model])(8)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    else:
        ends = ("unguarded", *given.variants.split(","))
        variants = [variant for variant in module.VARIANTS if variant.endswith(ends)]
        for model in module.MODELS:
            if model.endswith(given.model) if given.model else "larger" not in model:
                steps(given.setting, model, variants, given.memory)
    sys.stdout.flush()
    os._exit(0)  # the Trainers are still waiting for their next turn


main()
