"""A sweep over seeds, all in one `jit`, in which one member meets a NaN: python flax_sweep.py

It needs no guard. That member skips one update, and the others end as they would alone.
"""

import digits
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from lastgood.flax import TrainState, health

SEEDS, STEPS = 4, 200
UNLUCKY_SEED, BAD_STEP = 2, 60

model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])
images, labels = map(jnp.concatenate, zip(*digits.batches(corrupt=False), strict=True))
tx = optax.adam(3e-3)


def train(seed):
    init_key, data_key = jax.random.split(jax.random.key(seed))

    def train_step(state, step):
        rows = jax.random.choice(jax.random.fold_in(data_key, step), len(images), (32,))
        batch = jnp.where((seed == UNLUCKY_SEED) & (step == BAD_STEP), jnp.nan, images[rows])

        def loss_fn(params):
            logits = model.apply(params, batch)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean()

        return state.apply_gradients(grads=jax.grad(loss_fn)(state.params)), None

    state = TrainState.create(apply_fn=model.apply, params=model.init(init_key, images), tx=tx)
    return jax.lax.scan(train_step, state, jnp.arange(STEPS))[0]


sweep = jax.jit(jax.vmap(train))(jnp.arange(SEEDS))
for seed in range(SEEDS):
    member = jax.tree.map(lambda leaf, seed=seed: leaf[seed], sweep)
    alone = jax.jit(train)(seed)
    gaps = jax.tree.map(lambda a, b: np.abs(a - b).max(), member.params, alone.params)
    accuracy = digits.accuracy(lambda x, member=member: model.apply(member.params, x))
    print(
        f"seed {seed}: skipped {health(member).skipped}, test accuracy {accuracy:.3f}, "
        f"weights within {max(jax.tree.leaves(gaps)):.0e} of its run alone"
    )
