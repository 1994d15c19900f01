"""Every Python block of the manual runs, and every link in it leads somewhere."""

import doctest
import os
import re
import runpy
from contextlib import closing
from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
import numpyro
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from accelerate import Accelerator
from flax import nnx
from numpyro.infer import SVI, Trace_ELBO, autoguide

import lastgood
import lastgood.flax
import lastgood.torch
from lastgood import transformers
from lastgood.lightning import LastGood
from tests.flax import support as flax
from tests.lightning import support as lightning
from tests.support import DEVICE, ROOT
from tests.torch.support import batches, network
from tests.transformers import support as hugging_face
from tests.versions import needs

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# These pages have whole programs. The others have fragments, whose names the tests supply.
WHOLE = {
    name: (ROOT / "docs" / f"{name}.md").read_text()
    for name in ("tutorial", "troubleshooting", "recipes")
}


def blocks(text, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


FRAGMENTS = [
    pytest.param(page.stem, code, id=f"{page.stem}-{number}")
    for page in PAGES
    if page.stem not in WHOLE
    for number, code in enumerate(blocks(page.read_text()))
]
NEW_TORCH = needs("torch>=2.7")  # the TRL that installs beside an older one needs Triton
PROGRAMS = [
    pytest.param(WHOLE["tutorial"] + WHOLE["troubleshooting"], id="tutorial"),
    *(
        pytest.param(section, id=section.splitlines()[0], marks=[NEW_TORCH] * ("trl" in section))
        for section in WHOLE["recipes"].split("\n## ")
        if blocks(section)
    ),
]


def for_lightning():
    def trainer(callbacks):
        return lightning.trainer(*callbacks)

    data = lightning.loader(batches(bad=[3]))
    return {"Trainer": trainer, "LastGood": LastGood, "model": lightning.Module(), "data": data}


def for_torch():
    model, data = network(), batches(bad=[3])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def loss_of(batch):
        return (model(batch[0]) - batch[1]).square().mean()

    def train_step(batch):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()

    with (
        pytest.raises(lastgood.TrainingHalted) as halt,
        lastgood.torch.Guard("halted", model, optimizer, policy=lastgood.Policy.halt()) as guard,
    ):
        guard.wrap(train_step)(data[3])
    scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 9), torch.amp.GradScaler("cpu")
    loops = {"batches": data, "loader": data, "epochs": 2, "windows": [data[:2], data[2:4]]}
    return locals() | loops | {"Guard": lastgood.torch.Guard, "halt": halt.value}


def for_accelerate():
    model = network()
    accelerator = Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))

    def loss_of(batch):
        return (model(batch[0]) - batch[1]).square().mean()

    return locals() | {"loader": batches(bad=[3]), "Guard": lastgood.torch.Guard}


def for_flax(code):
    given = {"Guard": lastgood.flax.Guard, "batches": flax.batches(bad=[3]), "steps": 8}
    given |= {"state": flax.linen_state(), "train_step": flax.jitted_step, "options": None}
    if "TrainState" in code:
        model = flax.nn.Dense(1)
        params = model.init(jax.random.key(0), np.zeros(4))
        given |= {"model": model, "params": params, "grads": params, "tx": flax.ADAM}
        given["train_step"] = dense_step
    if "halt." in code:
        with pytest.raises(lastgood.TrainingHalted) as halt:
            data, policy = given["batches"], lastgood.Policy.halt()
            flax.train("own", given["state"], flax.jitted_step, data, policy=policy)
        given["halt"] = halt.value
    if "NNX" in code:
        given |= dict(zip(("model", "optimizer", "metrics"), flax.nnx_state(), strict=True))
        given["train_step"] = flax.nnx_step
    if "make_mesh" in code:
        given |= {"jax": jax, "nnx": nnx, "optax": optax, "ocp": ocp, "os": os, "Model": flax.Model}
        given |= {"skip_nonfinite": lastgood.flax.skip_nonfinite, "train_step": nnx_loss_step}
        given["batches"] = [jax.tree.map(lambda rows: rows[:4], b) for b in given["batches"]]
    if "Equinox" in code:
        model = eqx.nn.Linear(4, 1, key=jax.random.key(0))
        given |= {"model": model, "opt_state": flax.ADAM.init(model), "make_step": equinox_step}
    if "svi." in code:
        svi = SVI(normal, autoguide.AutoNormal(normal), numpyro.optim.Adam(0.1), Trace_ELBO())
        given |= {"svi": svi, "data": 1.0, "state": svi.init(jax.random.key(0), 1.0)}
    return given


def dense_step(state, batch):
    loss_and_grads = jax.value_and_grad(lambda p: (state.apply_fn(p, batch[0]) ** 2).mean())
    loss, grads = loss_and_grads(state.params)
    return state.apply_gradients(grads=grads), loss


def nnx_loss_step(model, optimizer, batch):
    loss, grads = nnx.value_and_grad(lambda m: ((m(batch[0]) - batch[1]) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def equinox_step(model, opt_state, x, y):
    loss, grads = eqx.filter_value_and_grad(lambda m: ((jax.vmap(m)(x) - y) ** 2).mean())(model)
    updates, opt_state = flax.ADAM.update(grads, opt_state)
    return loss, eqx.apply_updates(model, updates), opt_state


def normal(data):
    mean = numpyro.sample("mean", numpyro.distributions.Normal())
    numpyro.sample("seen", numpyro.distributions.Normal(mean), obs=data)


@pytest.mark.parametrize("text", PROGRAMS)
def test_a_program_runs_as_pasted_and_prints_what_is_shown(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pasted.py").write_text("\n".join(blocks(text)))
    runpy.run_path(str(tmp_path / "pasted.py"), run_name="__main__")
    shown = "".join(f"...{block}" for block in blocks(text, "text"))
    printed = capsys.readouterr().out
    assert shown
    assert doctest.OutputChecker().check_output(f"{shown}...", printed, doctest.ELLIPSIS), printed


@pytest.mark.slow
@pytest.mark.parametrize(("page", "code"), FRAGMENTS)
def test_a_fragment_runs(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "LastGood(trainer" in code:
        data = hugging_face.samples(bad=[9])
        given = {"trainer": hugging_face.trainer(tmp_path, data), "LastGood": transformers.LastGood}
    elif "accelerator" in code:
        given = for_accelerate()
    elif "Trainer" in code:
        given = for_lightning()
    elif page == "torch" or "torch" in code:
        given = for_torch()
    else:
        given = for_flax(code)
    modules = SimpleNamespace(lastgood=lastgood, torch=torch, jax=jax, np=np, nnx=nnx, ocp=ocp)
    with closing(lastgood.flax.Guard("own")) as guard:
        names = vars(modules) | given | {"optax": optax, "guard": guard, "path": tmp_path / "saves"}
        exec(code, names)
    if "runs/a" in code:
        assert [incident.action for incident in lastgood.incidents("runs/a")][:1] == ["skip"]
        assert lastgood.latest("runs/a")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
