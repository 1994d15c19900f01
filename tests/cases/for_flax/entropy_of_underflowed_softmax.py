"""A softmax underflows to exactly zero, so its log is -inf and the entropy is 0 * -inf."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

SOURCE = "https://github.com/kkirchheim/pytorch-ood/issues/84"
EXPECT = {
    "step": 3,
    "phase": "forward",
    "ops": ["log"],
    "rows": [2],
    "module": "detector",
    "hint": "log of 0",
}

TX = optax.adam(1e-3)


class Detector(nn.Module):
    def __call__(self, logits):
        probs = nn.softmax(logits)
        surprise = -jnp.log(probs)  # culprit
        return (probs * surprise).sum(-1)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.remat(Detector)(name="detector")(nn.Dense(5)(x))


def loss_fn(params, batch):
    return Net().apply(params, batch).mean()


def train_step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
    updates, opt = TX.update(grads, state["opt"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss


def build():
    rng = np.random.default_rng(0)
    batches = rng.normal(size=(5, 4, 3)).astype(np.float32)
    batches[3, 2] *= 1e3
    params = Net().init(jax.random.key(0), batches[0])
    return {"params": params, "opt": TX.init(params)}, train_step, list(batches)
