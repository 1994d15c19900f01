"""The demo's claims, and the examples on copies of lastgood installed outside the checkout."""

import re
import subprocess
import sys

import pytest

import lastgood
from examples import installs
from tests.support import ROOT, actions

pytestmark = pytest.mark.slow


def test_every_claim_of_the_demo_holds(stock_compiler):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"\byes\b", done.stdout)) == 14
    assert "finite checkpoints" in done.stdout


def test_the_other_examples_run_on_an_installed_copy(tmp_path):
    """The demo runs the Lightning and the Linen example, from a wheel and from a git URL."""
    install = installs.Install(tmp_path, "wheel")
    assert install.location.is_relative_to(tmp_path)
    assert (install.location / "py.typed").exists()
    assert (install.location / "report" / "page.css").exists()

    for name in ("torch", "nnx"):
        printed = install.run(f"examples/{name}_digits.py")
        assert float(printed.split()[-1]) > 0.9
        assert actions(tmp_path / "runs" / name) == [(60, "skip")]

    fitted, observed = re.findall(r"mean ([\d.]+)", install.run("examples/numpyro_svi.py"))
    assert float(fitted) == pytest.approx(float(observed), abs=0.15)
    assert lastgood.incidents(tmp_path / "runs" / "svi")

    sweep = install.run("examples/flax_sweep.py")
    assert re.findall(r"skipped (\d)", sweep) == ["0", "0", "1", "0"]
    assert all(float(found) > 0.9 for found in re.findall(r"accuracy ([\d.]+)", sweep))
    assert all(float(found) < 1e-3 for found in re.findall(r"within (\S+)", sweep))
