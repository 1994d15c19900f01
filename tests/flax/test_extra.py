"""What a loop keeps in a dict in `extra`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import core, nnx, struct
from flax.training.early_stopping import EarlyStopping

from tests.flax.support import SGD, State, line, line_step, train, values


def resumed_from(saved, fresh, folder):
    loops = {"value": saved}, {"value": fresh}
    for loop in loops:
        train(folder, line(), line_step, [1.0], extra={"loop": loop})
    return loops[1]["value"]


def test_a_weak_type_stays_weak(tmp_path):
    saved = [jnp.asarray(0.5), jnp.full(2, 3), jnp.float32(1)]
    resumed = resumed_from(saved, None, tmp_path)
    assert [leaf.weak_type for leaf in resumed] == [True, True, False]
    assert values(resumed) == values(saved)


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: EarlyStopping().update(seed),
        lambda seed: nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)))),
        lambda seed: core.freeze({"dense": {"kernel": jnp.full(2, seed)}}),
        lambda seed: eqx.nn.Sequential(
            [eqx.nn.Linear(2, 2, key=jax.random.key(seed)), eqx.nn.Lambda(jnp.tanh)]
        ),
        lambda seed: State.create(apply_fn=None, tx=SGD, batch_stats={}, **line(seed)),
    ],
    ids=["early_stopping", "nnx_state", "frozen_dict", "equinox", "train_state"],
)
def test_any_pytree_comes_back_in_its_own_classes(make, tmp_path):
    saved = make(1)
    resumed = resumed_from(saved, make(2), tmp_path)
    assert jax.tree.structure(resumed) == jax.tree.structure(saved)
    assert values(resumed) == values(saved)


def test_a_resume_says_which_class_the_program_must_give(tmp_path):
    class Local(EarlyStopping):
        pass

    saved = struct.dataclass(Local)()
    with pytest.raises(ValueError, match="has a Local, with the fields"):
        resumed_from(saved, None, tmp_path)
    assert resumed_from(saved, saved.replace(patience=3), tmp_path).patience == 0


def test_an_array_takes_the_sharding_of_the_one_in_its_place(tmp_path):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    saved, fresh = (jax.device_put(jnp.arange(4.0) * seed, sharding) for seed in (1, 2))
    resumed = resumed_from(saved, fresh, tmp_path)
    assert (values(resumed), resumed.sharding) == (values(saved), sharding)
