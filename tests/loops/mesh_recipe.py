"""A Flax run as large ones are written, drawn from a seed: its devices, its compiling, its memory.

Every run has one bad batch, later a streak of them that starts a rollback, and a kill.
"""

import functools
import random
from contextlib import ExitStack
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training import train_state
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from lastgood.flax import TrainState, skip_nonfinite
from tests.versions import has

DEVICES, ROWS, BAD_ROW = 4, 8, 5
STEPS, STREAK = 20, range(9, 15)
# The field of the batch that each fault is in, and its value. `toll` is only added to the loss.
FAULTS = {
    "nan_input": ("x", np.nan),
    "negative_root": ("gain", -1.0),
    "root_of_zero": ("gain", 0.0),
    "loss_alone": ("toll", 0.0),
}


@dataclass(frozen=True)
class MeshRecipe:
    state: str
    hook: bool
    devices: str
    call: str
    donates: bool
    offloads: bool
    transfer_guard: bool
    accumulates: bool
    mode: str
    fault: str
    bad_step: int
    kill_step: int


def draw_mesh(seed):
    pick = random.Random(seed).choice
    state = pick(["TrainState", "TrainState", "optax", "nnx", "nnx"])
    mapped = [] if state == "nnx" else ["shard_map", "pmap"]
    devices = pick(["one", "placed", "auto", "explicit", *mapped])
    cached = ["cached_partial", "cached_partial outside"] * (state == "nnx")
    call = pick(["jit", "jit", "in Python", *["ahead of time"] * 2 * (devices != "pmap"), *cached])
    # JAX 0.8 cannot return an array to host memory on a CPU.
    can_offload = state != "nnx" and devices in ("placed", "auto", "explicit") and has("jax>=0.10")
    return MeshRecipe(
        state=state,
        hook=pick([True, True, False]),
        devices=devices,
        call=call,
        donates=pick([True, True, False]),
        offloads=pick([True, False]) and can_offload,
        transfer_guard=pick([True, False]),
        accumulates=pick([True, False]),
        mode=pick(["default", "default", "default", "late", "low_memory"]),
        fault=pick([*FAULTS]),
        bad_step=pick(range(STREAK.start - 1)),
        kill_step=pick(range(3, STEPS)),
    )


def mesh_batches(recipe):
    rng = np.random.default_rng(0)
    shapes = {"x": (ROWS, 4), "y": (ROWS, 4), "gain": (ROWS, 1), "toll": (ROWS, 1)}
    data = [
        {name: rng.uniform(0.5, 1.5, shape).astype("f4") for name, shape in shapes.items()}
        for _ in range(STEPS)
    ]
    field, value = FAULTS[recipe.fault]
    data[recipe.bad_step][field][BAD_ROW] = value
    for index in STREAK:
        data[index]["gain"][BAD_ROW] = -1
    return data


def loss_of(params, batch):
    scale = jnp.sqrt(batch["gain"] * jnp.exp(params["log_scale"]))
    hidden = jnp.tanh(batch["x"][:, :, None] * _whole(params["w"])).sum(1)
    return jnp.mean((scale * hidden - batch["y"]) ** 2) - jnp.mean(jnp.log(batch["toll"]))


def _whole(weight):
    """Gathered, where the axes are explicit."""
    is_split = any(jax.typeof(weight).sharding.spec)
    return jax.sharding.reshard(weight, P()) if is_split else weight


class Net(nnx.Module):
    def __init__(self, params):
        self.w, self.log_scale = nnx.Param(params["w"]), nnx.Param(params["log_scale"])


class MeshLoop:
    """One launch of a recipe's program. `states` are the loop's, and `step` moves them on."""

    def __init__(self, recipe):
        self.recipe = recipe
        self.traces = 0
        kind = AxisType.Explicit if recipe.devices == "explicit" else AxisType.Auto
        self.mesh = jax.make_mesh((DEVICES,), ("d",), (kind,))
        tx = optax.adam(0.05)
        tx = optax.MultiSteps(tx, 2).gradient_transformation() if recipe.accumulates else tx
        self.tx = skip_nonfinite(tx) if recipe.hook and recipe.state != "TrainState" else tx
        self.states = self._start()

    def settings(self):
        stack = ExitStack()
        if self.recipe.devices in ("auto", "explicit"):
            stack.enter_context(jax.set_mesh(self.mesh))
        if self.recipe.transfer_guard:
            stack.enter_context(jax.transfer_guard("disallow"))
        return stack

    def begin(self, guard, example):
        """Restores, replicates and compiles, in the order of Flax's own examples."""
        recipe = self.recipe
        if guard:
            restored = guard.restore(*self.states)
            self.states = restored if len(self.states) > 1 else (restored,)
        if recipe.devices == "pmap":
            with jax.transfer_guard("allow"):
                stacked = jax.tree.map(lambda leaf: np.stack([leaf] * DEVICES), self.states)
                self.states = jax.pmap(lambda states: states, "d")(stacked)
        compiled = self.jitted = self._compile()
        if recipe.call == "ahead of time":
            compiled = compiled.lower(*self.states, self._put(example)).compile()
        step = (lambda *given: compiled(*given)) if recipe.call == "in Python" else compiled
        count = range(len(self.states))
        options = {"state_argnums": count, "params": "0"} if recipe.state == "optax" else {}
        wrap = functools.partial(guard.wrap, **options) if guard else lambda step: step
        if recipe.call == "cached_partial":
            self._step = wrap(nnx.cached_partial(step, *self.states))
        elif recipe.call == "cached_partial outside":
            self._step = nnx.cached_partial(wrap(step), *self.states)
        else:
            self._step = wrap(step)

    def step(self, batch):
        given = () if self.recipe.call.startswith("cached") else self.states
        results = self._step(*given, self._put(batch))
        if self.recipe.state != "nnx":
            self.states = results[:-1]

    def leaves(self):
        """By name, and with no record of the hook's."""
        tree = nnx.state(self.states) if self.recipe.state == "nnx" else self.states
        named = ((jax.tree_util.keystr(p), leaf) for p, leaf in jax.tree.leaves_with_path(tree))
        return {name: leaf for name, leaf in named if "lastgood" not in name}

    def _start(self):
        recipe = self.recipe
        weights = np.random.default_rng(1).normal(size=(4, 4)).astype("f4") / 2
        params = {"w": jnp.asarray(weights), "log_scale": jnp.zeros(1)}
        if recipe.state == "nnx":
            model = Net(params)
            states = model, nnx.Optimizer(model, self.tx, wrt=nnx.Param)
            nnx.update(states, self._placed(nnx.state(states)))
            return states
        if recipe.state == "optax":
            return self._placed((params, self.tx.init(params)))
        kind = TrainState if recipe.hook else train_state.TrainState
        state = kind.create(apply_fn=None, params=params, tx=self.tx)
        return self._placed((state.replace(step=jnp.zeros((), jnp.int32)),))

    def _placed(self, states):
        """Matrices are split over the devices, unless each computes its own update."""
        recipe = self.recipe
        if recipe.devices in ("one", "pmap"):
            return states

        def place(path, leaf):
            is_split = leaf.ndim == 2 and recipe.devices != "shard_map"
            is_moment = any(name in jax.tree_util.keystr(path) for name in (".mu", ".nu"))
            memory = "pinned_host" if recipe.offloads and is_moment else None
            return jax.device_put(
                leaf, NamedSharding(self.mesh, P(*"d" * is_split), memory_kind=memory)
            )

        return jax.tree.map_with_path(place, states)

    def _put(self, batch):
        if self.recipe.devices == "one":
            return jax.device_put(batch)
        if self.recipe.devices != "pmap":
            return jax.device_put(batch, NamedSharding(self.mesh, P("d")))
        split = jax.tree.map(lambda rows: rows.reshape(DEVICES, -1, rows.shape[1]), batch)
        with jax.transfer_guard("allow"):
            return _on_each_device(split)

    def _compile(self):
        recipe = self.recipe
        is_mapped = recipe.devices in ("shard_map", "pmap")

        def gradients(params, batch):
            self.traces += 1
            found = jax.value_and_grad(loss_of)(params, batch)
            return jax.lax.pmean(found, "d") if is_mapped else found

        def state_step(state, batch):
            state = _on_device(state) if recipe.offloads else state
            loss, grads = gradients(state.params, batch)
            return state.apply_gradients(grads=grads), loss

        def optax_step(params, opt_state, batch):
            opt_state = _on_device(opt_state) if recipe.offloads else opt_state
            loss, grads = gradients(params, batch)
            updates, opt_state = self.tx.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state, loss

        def nnx_step(model, optimizer, batch):
            def loss_fn(model):
                return loss_of({"w": model.w[...], "log_scale": model.log_scale[...]}, batch)

            self.traces += 1
            loss, grads = nnx.value_and_grad(loss_fn)(model)
            optimizer.update(model, grads)
            return loss

        count = len(self.states)
        donated = tuple(range(count)) if recipe.donates else ()
        if recipe.state == "nnx":
            return nnx.jit(nnx_step, donate_argnums=donated)
        step = optax_step if recipe.state == "optax" else state_step
        if recipe.devices == "pmap":
            return jax.pmap(step, "d", donate_argnums=donated)
        if recipe.devices == "shard_map":
            specs = {"in_specs": (*[P()] * count, P("d")), "out_specs": P(), "check_vma": False}
            step = jax.shard_map(step, mesh=self.mesh, **specs)
        shardings = (*jax.tree.map(lambda leaf: leaf.sharding, self.states), None)
        placed = {} if recipe.devices == "one" else {"out_shardings": shardings}
        return jax.jit(step, donate_argnums=donated, **placed)


_on_each_device = jax.pmap(lambda batch: batch, "d")


def _on_device(tree):
    return jax.device_put(tree, jax.memory.Space.Device)
