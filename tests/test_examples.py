"""The demo, and the examples: what they claim, and that they run on an installed copy."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch

import lastgood
from tests import installs
from tests.support import ROOT, actions

pytestmark = pytest.mark.slow

CORRUPT = 60  # the index of the bad batch


def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        return importlib.import_module(name)


class LightningExample:
    name = "lightning"

    def state(self, model):
        return [dict(model.state_dict()), model.trainer.optimizers[0].state_dict()["state"]]

    def checkpoints(self, folder):
        return list(folder.rglob("*.ckpt"))

    def load(self, path):
        saved = torch.load(path, weights_only=True)
        return [dict(saved["state_dict"]), saved["optimizer_states"][0]["state"]]


class LinenExample:
    name = "linen"

    def state(self, state):
        return state

    def checkpoints(self, folder):
        return [path.parent for path in folder.rglob("_METADATA")]

    def load(self, path):
        template = example("linen_digits").initial_state().replace(step=np.zeros((), "i4"))
        with ocp.StandardCheckpointer() as orbax:
            return orbax.restore(path, template)


FRAMEWORKS = (LightningExample(), LinenExample())
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)


def train(framework, folder, batches, **options):
    return example(f"{framework.name}_digits").train(folder, batches, **options)


def unguarded_state(framework, folder, batches):
    return framework.state(train(framework, folder, batches, guarded=False))


def bits(state):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)]


def finite_checkpoints(framework, folder):
    saved = (jax.tree.leaves(framework.load(path)) for path in framework.checkpoints(folder))
    return [all(np.isfinite(np.asarray(leaf)).all() for leaf in leaves) for leaves in saved]


def without_corrupt_batch():
    batches = example("digits").batches()
    return batches[:CORRUPT] + batches[CORRUPT + 1 :]


def test_the_demo_tells_its_story_on_one_screen(tmp_path):
    command = [sys.executable, ROOT / "examples/demo.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert len(done.stdout.splitlines()) <= 24
    _, lost, saved, fault, report = done.stdout.split("\n\n")
    assert re.search(r"accuracy 1?\d\.\d%\. The checkpoint is NaN", lost)
    assert re.search(r"accuracy 9\d\.\d%\. The checkpoint is finite", saved)
    line = "images = images / images.std(dim=1, keepdim=True)"
    assert line in fault
    assert re.search(r"rows +7\n", fault)
    assert line in Path(report.splitlines()[-1].strip()).read_text()


@each_framework
def test_a_corrupt_batch_ruins_an_unguarded_run_and_all_its_checkpoints(framework, tmp_path):
    model = train(framework, tmp_path, example("digits").batches(), guarded=False)
    assert example(f"{framework.name}_digits").accuracy(model) < 0.2
    assert finite_checkpoints(framework, tmp_path) == [False] * 2


@each_framework
def test_a_guarded_run_equals_the_run_without_that_batch(framework, tmp_path):
    model = train(framework, tmp_path / "guarded", example("digits").batches())
    assert example(f"{framework.name}_digits").accuracy(model) > 0.9
    assert set(finite_checkpoints(framework, tmp_path / "guarded")) == {True}
    expected = unguarded_state(framework, tmp_path / "without", without_corrupt_batch())
    assert bits(framework.state(model)) == bits(expected)


@each_framework
def test_on_clean_data_a_guarded_run_equals_an_unguarded_one(framework, tmp_path):
    clean = example("digits").batches(corrupt=False)
    guarded = framework.state(train(framework, tmp_path / "guarded", clean))
    assert bits(guarded) == bits(unguarded_state(framework, tmp_path / "unguarded", clean))


@pytest.mark.parametrize("source", installs.SOURCES)
def test_each_front_ends_example_runs_on_an_installed_copy(source, tmp_path):
    """Those of Lightning and Linen resume a run that has halted in this process."""
    install = installs.Install(tmp_path, source)
    assert install.location.is_relative_to(tmp_path)
    assert (install.location / "py.typed").exists()
    assert (install.location / "report" / "page.css").exists()
    runs = tmp_path / "runs"
    batches = example("digits").batches()
    for framework in FRAMEWORKS:
        with pytest.raises(lastgood.TrainingHalted) as halt:
            train(framework, runs / framework.name, batches, policy=lastgood.Policy.halt())
        before = unguarded_state(framework, runs / "before" / framework.name, batches[:CORRUPT])
        assert bits(framework.load(halt.value.checkpoint)) == bits(before)

    names = ("torch", "lightning", "linen", "transformers")
    printed = install.run_examples(*(f"{name}_digits" for name in names))

    assert all(float(text.split()[-1]) > 0.9 for text in printed.values())
    assert actions(runs / "torch") == [(CORRUPT, "skip")]
    (incident,) = lastgood.incidents(runs / "transformers")
    assert (incident.action, incident.origin.samples) == ("skip", (CORRUPT * 32 + 7,))
    for framework in FRAMEWORKS:
        assert actions(runs / framework.name) == [(CORRUPT, "halt")]
        folder = runs / "without" / framework.name
        expected = unguarded_state(framework, folder, without_corrupt_batch())
        assert bits(framework.load(lastgood.latest(runs / framework.name))) == bits(expected)


def test_the_other_jax_examples_run_on_an_installed_copy(tmp_path, stock_compiler):
    install = installs.Install(tmp_path, "wheel")
    printed = install.run_examples("nnx_digits", "numpyro_svi", "flax_sweep")

    assert float(printed["nnx_digits"].split()[-1]) > 0.9
    assert actions(tmp_path / "runs" / "nnx") == [(CORRUPT, "skip")]

    fitted, observed = re.findall(r"mean ([\d.]+)", printed["numpyro_svi"])
    assert float(fitted) == pytest.approx(float(observed), abs=0.15)
    assert lastgood.incidents(tmp_path / "runs" / "svi")

    sweep = printed["flax_sweep"]
    assert re.findall(r"skipped (\d)", sweep) == ["0", "0", "1", "0"]
    assert all(float(found) > 0.9 for found in re.findall(r"accuracy ([\d.]+)", sweep))
    assert all(float(found) < 1e-3 for found in re.findall(r"within (\S+)", sweep))


def test_the_sharded_example_resumes_and_its_own_checkpoints_open_without_the_guard(tmp_path):
    def launch(folder, *steps):
        command = [sys.executable, ROOT / "examples/nnx_sharded.py", folder, *steps]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    launch(tmp_path, "100")
    printed = launch(tmp_path)
    assert "from step 100" in printed and "on 4 devices" in printed
    assert float(printed.split()[-1]) > 0.9
    assert actions(tmp_path / "guard") == [(CORRUPT, "skip")]
    with ocp.CheckpointManager(tmp_path / "own") as manager:
        assert manager.all_steps() == [150, 200]
        saved = manager.restore(200, args=ocp.args.StandardRestore())
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(saved))
