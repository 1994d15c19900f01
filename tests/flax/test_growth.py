"""What starts as None or empty, in the state or in `extra`, resumes as what it has become."""

from collections import Counter, defaultdict

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import core, nnx, struct
from flax.training.early_stopping import EarlyStopping

from lastgood.flax import Guard
from tests.flax.support import line, line_step, train, values


def new_state():
    """Of a class that no module has, and with static fields that no file could hold."""

    @struct.dataclass
    class Local:
        params: dict
        later: object
        apply_fn: object = struct.field(pytree_node=False)

    layers = [eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh)]
    return Local({"w": jnp.ones(2), "net": eqx.nn.Sequential(layers)}, None, lambda: None)


def step(state, push):
    return state.replace(params=state.params | {"w": state.params["w"] + push}), 1.0


LATER = {
    "an array": lambda state: state.params["w"].astype(jnp.bfloat16),
    "the whole state": lambda state: state.replace(later=None),
    "plain values": lambda state: [jax.random.key(1), 3, (0.5, "text"), {1: jnp.zeros(0)}],
    "classes of libraries": lambda state: [
        optax.adam(0.1).init(core.freeze({"dense": {"w": state.params["w"]}})),
        nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))),
        EarlyStopping(patience=2),
        defaultdict(Counter, a=1),
    ],
}


@pytest.mark.parametrize("kind", LATER)
def test_a_none_comes_back_as_what_it_became(kind, tmp_path):
    for steps in (2, 3, 3):
        best, start = {"state": None}, new_state()
        with Guard(tmp_path, extra={"best": best}) as guard:
            state, guarded = guard.restore(start), guard.wrap(step)
            for i in range(guard.step, steps):
                if i == 1:
                    best["state"] = LATER[kind](state)
                    state = state.replace(later=best["state"])
                state, _ = guarded(state, 1.0)
        expected = LATER[kind](step(start, 1.0)[0])
        for found in (best["state"], state.later):
            assert jax.tree.structure(found) == jax.tree.structure(expected)
            assert values(found) == values(expected)
    assert state.params["w"].tolist() == [4, 4]


def test_a_program_that_has_changed_is_still_refused(tmp_path):
    def growing(state, push):
        return line_step(state | {"mean": state["params"]}, push)

    sharding = jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))
    start = jax.device_put(line(mean=None), sharding)
    train(tmp_path, start, growing, [1.0])
    assert train(tmp_path, start, growing, [1.0])["mean"].sharding == sharding
    with pytest.raises(ValueError, match="it has no leaf other"):
        train(tmp_path, line(mean=None, other=1.0), growing, [1.0])


def test_an_nnx_object_gains_a_variable_and_is_cloned_into_extra(tmp_path):
    def nnx_step(model):
        model.kernel[...] += 1
        model.mean = nnx.data(nnx.BatchStat(model.kernel[...] / 2))
        return 1.0

    ends = []
    for _ in range(2):
        model, best, seen = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), {"model": None}, []
        model.mean = nnx.data(None)
        clone = nnx.clone(model)
        with Guard(tmp_path, extra={"best": best, "log": {"seen": seen}}) as guard:
            guard.restore(model)
            for i in range(guard.step, 2):
                guard.wrap(nnx_step)(model)
                clone.kernel[...] = model.kernel[...]
                best["model"] = clone
                seen.append(i)
        ends.append((values((model, best)), type(model.mean), type(best["model"]), seen))
    assert ends[0] == ends[1]
