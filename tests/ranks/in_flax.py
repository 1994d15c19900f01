"""JAX in several processes: global arrays under `jit` and `shard_map`, local ones under `pmap`."""

import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from lastgood.flax import Guard
from tests.ranks.data import batches


def loss_of(params, key, rate, x, gain, y):
    hidden = jnp.sqrt((1 + (x @ params["first"]) ** 2) * gain)
    hidden *= jax.random.uniform(key, hidden.shape[1:]) >= rate
    return jnp.mean((hidden @ params["last"] - y) ** 2)


def update(state, batch, rate, lr, average=lambda tree: tree):
    key, drawn = jax.random.split(state["key"])
    loss, grads = average(jax.value_and_grad(loss_of)(state["params"], drawn, rate, *batch))
    updates, moments = optax.adam(lr).update(grads, state["moments"])
    params = optax.apply_updates(state["params"], updates)
    return state | {"params": params, "moments": moments, "key": key}, loss


@functools.cache
def compiled(engine, rate, lr):
    mesh = Mesh(jax.devices(), ("data",))
    averaged = functools.partial(
        update, rate=rate, lr=lr, average=lambda t: jax.lax.pmean(t, "data")
    )
    if engine == "pmap":
        return mesh, jax.pmap(averaged, "data")
    if engine == "shard_map":
        specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": False}
        return mesh, jax.jit(jax.shard_map(averaged, mesh=mesh, **specs))
    return mesh, jax.jit(functools.partial(update, rate=rate, lr=lr), donate_argnums=0)


def train(engine, folder, plan, random=False, stop=None, after=None, lr=0.01, **options):
    (mesh, step), rng, rank = (
        compiled(engine, 0.3 * random, lr),
        np.random.default_rng(0),
        jax.process_index(),
    )
    params = {"first": rng.normal(size=(4, 8)), "last": rng.normal(size=(8, 1))}
    state = {
        "params": params,
        "moments": optax.adam(lr).init(params),
        "bounds": np.array([0, 1, 2, -np.inf]),
    }
    state = jax.tree.map(lambda a: np.asarray(jnp.asarray(a)), state)
    state["key"] = np.asarray(jax.random.PRNGKey(rank if engine == "pmap" else 0))
    data = batches(plan, rank)

    def placed(array):
        split = engine == "sharding" and array.ndim and array.shape[0] > 2
        sharding = NamedSharding(mesh, P("data") if split else P())
        return jax.make_array_from_callback(array.shape, sharding, lambda at: array[at])

    if engine == "pmap":
        state, data = jax.tree.map(lambda a: jnp.asarray(a[None]), (state, data))
    else:
        rows = functools.partial(
            jax.make_array_from_process_local_data, NamedSharding(mesh, P("data"))
        )
        state, data = jax.tree.map(placed, state), jax.tree.map(rows, data)
    with Guard(folder, **options) as guard:
        state, guarded = guard.restore(state), guard.wrap(step)
        for _, batch in guard.steps(data[:stop]):
            state, _ = guarded(state, batch)
            if after:
                after(guard, state)
    leaves = jax.tree.leaves((state["params"], state["moments"]))
    whole = leaves if engine == "pmap" else process_allgather(leaves, tiled=True)
    return hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in whole)).hexdigest()
