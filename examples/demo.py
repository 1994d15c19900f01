"""Digits with one corrupt batch, unguarded and guarded, in Lightning and in Flax: make demo"""

import logging
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import digits
import installs
import jax
import lightning_digits
import linen_digits
import numpy as np
import orbax.checkpoint as ocp
import torch
from rich.console import Console
from rich.table import Table

import lastgood


class Lightning:
    example = lightning_digits

    def state(self, model):
        return [dict(model.state_dict()), model.trainer.optimizers[0].state_dict()["state"]]

    def checkpoints(self, folder):
        return list(folder.rglob("*.ckpt"))

    def load(self, path):
        saved = torch.load(path, weights_only=True)
        return [dict(saved["state_dict"]), saved["optimizer_states"][0]["state"]]


class Flax:
    example = linen_digits

    def state(self, state):
        return state

    def checkpoints(self, folder):
        return [path.parent for path in folder.rglob("_METADATA")]

    def load(self, path):
        with ocp.StandardCheckpointer() as orbax:
            return orbax.restore(
                path, linen_digits.initial_state().replace(step=np.zeros((), "i4"))
            )


class Outcome(NamedTuple):
    accuracy: float
    finite: int
    checkpoints: int


def same(left, right):
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


def compare(framework, root, installed):
    """The unguarded and the guarded outcome, and whether each claim holds."""
    example, corrupt, clean = framework.example, digits.batches(), digits.batches(corrupt=False)

    def state_after(name, batches, guarded=False):
        return framework.state(example.train(root / name, batches, guarded))

    def outcome(name, guarded):
        model = example.train(root / name, corrupt, guarded)
        saved = [jax.tree.leaves(framework.load(p)) for p in framework.checkpoints(root / name)]
        finite = sum(all(np.isfinite(np.asarray(leaf)).all() for leaf in s) for s in saved)
        return Outcome(example.accuracy(model), finite, len(saved)), framework.state(model)

    (lost, _), (kept, survivor) = outcome("unguarded", False), outcome("guarded", True)
    before, after = clean[: digits.CORRUPT], clean[digits.CORRUPT + 1 :]
    halted = None
    try:
        example.train(root / "halted", corrupt, policy=lastgood.Policy.halt())
    except lastgood.TrainingHalted as halt:
        print(f"\n{halt}\n")
        halted = framework.load(halt.checkpoint)

    claims = {
        "unguarded: only NaN checkpoints": lost.finite == 0 < lost.checkpoints,
        "guarded: over 90%, all checkpoints finite": (
            kept.accuracy > 0.9 and kept.finite == kept.checkpoints > 0
        ),
        "equals the run without that batch": same(survivor, state_after("without", before + after)),
        "on clean data, equals the unguarded run": same(
            state_after("clean", clean), state_after("clean guarded", clean, guarded=True)
        ),
        "a halt keeps the state before the bad step": (
            halted is not None and same(halted, state_after("before", before))
        ),
    }
    for source, install in installed.items():
        folder = shutil.copytree(root / "halted", root / source)
        install.run(f"examples/{example.__name__}.py", folder)
        resumed = [incident.action for incident in lastgood.incidents(folder)] == ["halt"]
        claims[f"a new process resumes it, from a {source}"] = resumed and same(
            framework.load(lastgood.latest(folder)), survivor
        )
    return lost, kept, claims


def main():
    warnings.simplefilter("ignore")
    logging.basicConfig(format="%(name)s: %(message)s", stream=sys.stdout)
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)

    with tempfile.TemporaryDirectory() as temp:
        installed = {s: installs.Install(Path(temp, s), s) for s in installs.SOURCES}
        results = {
            kind.__name__: compare(kind(), Path(temp, kind.__name__), installed)
            for kind in (Lightning, Flax)
        }

    checks = Table("", *results, title="Claims (states are compared bit for bit)")
    for claim in results["Flax"][2]:
        checks.add_row(
            claim, *("yes" if claims[claim] else "NO" for *_, claims in results.values())
        )
    summary = Table("", "", "test accuracy", "finite checkpoints", title="One corrupt batch")
    for name, (lost, kept, _) in results.items():
        for label, (accuracy, finite, total) in (("unguarded", lost), ("guarded", kept)):
            summary.add_row(name, label, f"{accuracy:.1%}", f"{finite} of {total}")
    Console().print(checks, summary)
    return 0 if all(all(claims.values()) for *_, claims in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
