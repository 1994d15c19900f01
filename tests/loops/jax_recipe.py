"""A small JAX run drawn from a seed: how it holds its state, how it is compiled, and its fault."""

import math
import random
from contextlib import nullcontext
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state

from lastgood.flax import Guard, TrainState, checked, skip_nonfinite
from tests.loops.recipe import BAD_ROW, FAULTS, ROWS, WINDOWS

OPTIMIZERS = {
    "sgd": optax.sgd(0.05, 0.9),
    "adamw": optax.adamw(optax.linear_schedule(0.05, 0.01, WINDOWS)),
    "clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.05)),
    "accumulating": optax.MultiSteps(optax.rmsprop(0.01), 2).gradient_transformation(),
}
WRAPPERS = {
    "none": lambda tx: tx,
    "skip_nonfinite": skip_nonfinite,
    "checked": checked,
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "zero_nans": lambda tx: optax.chain(optax.zero_nans(), tx),
}
RESULTS = {
    "loss": lambda loss: loss,
    "dict": lambda loss: {"unchecked": jnp.nan, "loss": loss},
    "nothing": lambda loss: None,
}


@dataclass(frozen=True)
class JaxRecipe:
    state: str
    optimizer: str
    wrapper: str
    form: str
    result: str
    fault: str
    bad_step: int
    python_state: bool
    always_rerun: bool


def draw_jax(seed):
    pick = random.Random(seed).choice
    return JaxRecipe(
        state=pick(["hooked", "flax", "params and opt_state"]),
        optimizer=pick([*OPTIMIZERS]),
        wrapper=pick([*WRAPPERS]),
        form=pick(["jit", "donating", "low_memory", "late", "scan"]),
        result=pick([*RESULTS]),
        fault=pick([*FAULTS]),
        bad_step=pick(range(WINDOWS)),
        python_state=pick([True, True, False]),
        always_rerun=pick([True, False]),
    )


def jax_batches(recipe):
    rng = np.random.default_rng(0)
    shapes = {"x": (ROWS, 3), "y": (ROWS, 1), "gain": (ROWS, 1)}
    data = [
        {name: rng.uniform(0.5, 1.5, shape).astype("f4") for name, shape in shapes.items()}
        for _ in range(WINDOWS)
    ]
    field, value = FAULTS[recipe.fault]
    data[recipe.bad_step][field][BAD_ROW] = value
    return data


def loss_of(params, batch):
    scale = jnp.sqrt(batch["gain"] * jnp.exp(params["log_scale"]))
    return jnp.mean((scale * jnp.tanh(batch["x"] @ params["w"]) - batch["y"]) ** 2)


def train_jax(recipe, data, folder=None):
    """The weights and the Python state at the end.

    With no folder the run has no guard, and drops the bad step's update by itself.
    """
    tx = WRAPPERS[recipe.wrapper](OPTIMIZERS[recipe.optimizer])
    params = {"w": jnp.full((3, 1), 1 / math.pi, "f4"), "log_scale": jnp.zeros(1)}
    result = RESULTS[recipe.result]

    def state_step(state, batch):
        loss, grads = jax.value_and_grad(loss_of)(state.params, batch)
        return state.apply_gradients(grads=grads), result(loss)

    def optax_step(params, opt_state, batch):
        loss, grads = jax.value_and_grad(loss_of)(params, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, result(loss)

    if recipe.state == "params and opt_state":
        step, states = optax_step, (params, tx.init(params))
    else:
        kind = TrainState if recipe.state == "hooked" else train_state.TrainState
        step, states = state_step, (kind.create(apply_fn=None, params=params, tx=tx),)
    donated = range(len(states)) if recipe.form in ("donating", "low_memory") else ()
    compiled = jax.jit(step, donate_argnums=donated)
    calls, drawn, rng = 0, [], np.random.default_rng(1)

    def with_python_state(*arguments):
        nonlocal calls
        *states, batch = arguments
        calls += 1
        drawn.append(rng.uniform(0.9, 1.1))
        factor = np.float32(drawn[-1] + calls / 100 + len(drawn) / 200)
        return compiled(*states, batch | {"x": batch["x"] * factor})

    step = plain = with_python_state if recipe.python_state else compiled

    def body(states, batch):
        *states, output = plain(*states, batch)
        return tuple(states), output

    options = dict.fromkeys({recipe.form} & {"late", "low_memory"}, True)
    with Guard(folder, **options) if folder else nullcontext() as guard:
        if recipe.form == "scan":
            kept = data if guard else data[: recipe.bad_step] + data[recipe.bad_step + 1 :]
            xs = jax.tree.map(lambda *rows: np.stack(rows), *kept)
            states, _ = (guard.scan if guard else jax.lax.scan)(body, states, xs)
        else:
            if guard:
                guard.restore(*states)
                step = guard.wrap(step)
            for index, batch in enumerate(data):
                if guard or index != recipe.bad_step:
                    *states, _ = step(*states, batch)
                else:
                    step(*jax.tree.map(jnp.copy, states), batch)
    return getattr(states[0], "params", states[0]), (calls, drawn, rng.random())
