"""A Flax Linen run that survives a corrupt batch: python linen_digits.py [FOLDER]"""

import sys
from pathlib import Path

import digits
import flax.linen as nn
import jax
import optax
import orbax.checkpoint as ocp
from flax.training import train_state
from orbax.checkpoint.checkpoint_managers import LatestN

from lastgood.flax import Guard


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images, training):
        hidden = nn.BatchNorm(use_running_average=not training, momentum=0.9)(nn.Dense(64)(images))
        return nn.Dense(10)(nn.relu(hidden))


class TrainState(train_state.TrainState):
    batch_stats: dict


MODEL, OPTIMIZER = Classifier(), optax.adam(3e-3)


def initial_state():
    variables = MODEL.init(jax.random.key(0), jax.numpy.zeros((1, 64)), training=False)
    return TrainState.create(apply_fn=MODEL.apply, tx=OPTIMIZER, **variables)


@jax.jit
def train_step(state, batch):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, changed = state.apply_fn(variables, batch[0], training=True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), changed

    (loss, changed), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **changed), loss


def loop(state, step, numbered_batches, manager):
    with manager:
        for index, batch in numbered_batches:
            state, _ = step(state, batch)
            manager.save(index, args=ocp.args.StandardSave(state))
    return state


def train(folder, batches, guarded=True, policy=None):
    options = ocp.CheckpointManagerOptions(save_interval_steps=50, preservation_policy=LatestN(2))
    manager = ocp.CheckpointManager(folder.absolute() / "own", options=options)
    if not guarded:
        return loop(initial_state(), train_step, enumerate(batches), manager)
    with Guard(folder, policy=policy) as guard:
        state = guard.restore(initial_state())
        return loop(state, guard.wrap(train_step), guard.steps(batches), guard.protect(manager))


def accuracy(state):
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    return digits.accuracy(lambda images: MODEL.apply(variables, images, training=False))


if __name__ == "__main__":
    state = train(Path(sys.argv[1] if sys.argv[1:] else "runs/linen"), digits.batches())
    print(f"test accuracy {accuracy(state):.3f}")
