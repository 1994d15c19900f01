"""Runs that were written after the thresholds were fixed, and that no threshold was tuned on."""

import math
from functools import partial

import numpy as np

from benchmarks.rescue import models
from benchmarks.rescue.models import cross_entropy, dense, layer, mlp, mlp_weights, relu
from benchmarks.rescue.workloads import changed, classifier, constant, digits, transformer, warm_up


def sigmoid(xp, x):
    return (1 + xp.tanh(x / 2)) / 2


def gated_weights(rng):
    sizes = {
        "value": (64, 96),
        "gate": (64, 96),
        "value2": (96, 96),
        "gate2": (96, 96),
        "out": (96, 10),
    }
    return {key: w for name, size in sizes.items() for key, w in dense(rng, name, *size).items()}


def gated(xp, w, x):
    for suffix in ("", "2"):
        x = layer(w, "value" + suffix, x) * (1 + relu(xp, layer(w, "gate" + suffix, x)))
    return layer(w, "out", x)


def residual_weights(rng):
    blocks = (mlp_weights(rng, (48, 48, 48), f"block{i}_") for i in range(5))
    inner = {key: w for block in blocks for key, w in block.items()}
    return dense(rng, "in", 64, 48) | inner | dense(rng, "out", 48, 10)


def residual(xp, w, x):
    """With no normalization."""
    x = layer(w, "in", x)
    for i in range(5):
        x = x + mlp(xp, w, x, relu, f"block{i}_")
    return layer(w, "out", x)


def squared_hinge(xp, outputs, one_hot):
    return (relu(xp, 1 - (2 * one_hot - 1) * outputs) ** 2).sum(-1).mean()


def two_heads(rng):
    heads = mlp_weights(rng, (64, 32, 10), "helper") | dense(rng, "out", 64, 10)
    return mlp_weights(rng, (64, 64, 64)) | heads


def with_helper(xp, w, batch):
    x, y, weight = batch
    features = relu(xp, mlp(xp, w, x))
    helper = cross_entropy(xp, mlp(xp, w, features, name="helper"), y)
    return cross_entropy(xp, layer(w, "out", features), y) + weight * helper


def head_alone_later(xp, w, batch):
    x, y, trains_all = batch
    features = relu(xp, mlp(xp, w, x))
    features = trains_all * features + (1 - trains_all) * models.stop_gradient(xp, features)
    return cross_entropy(xp, layer(w, "out", features), y)


def until(last, change=lambda rng, x, y: (x, y)):
    """Batches with a weight that is 1 up to that step and then 0. `change` acts from then on."""
    batch = changed(range(last, 10**6), change)
    return lambda rng, step: (*batch(rng, step), step < last)


def classes_in_turn(rng, step):
    x, y = digits(rng, step, 160)
    known = np.flatnonzero(y.argmax(-1) < 4 + 3 * (step // 300))[:24]
    return x[known], y[known]


def one_cycle(peak, steps):
    up = 0.3 * steps

    def rate(step):
        angle = step / up if step < up else 1 + (step - up) / (steps - up)
        return peak * (1 - math.cos(math.pi * angle)) / 2

    return rate


def own_loss(loss, batch):
    workload = classifier("adam", constant(0.003), weights=two_heads, batch=batch, steps=1000)
    workload.losses[""] = loss
    return workload


_relu = partial(mlp, activation=relu)
_ADAM = {"rate": warm_up(0.002, 100)}

DIVERGING = {
    "saturating sigmoids, Adam": classifier(
        "adam",
        warm_up(0.5, 700),
        {"rate": warm_up(0.01, 100)},
        model=partial(mlp, activation=sigmoid),
        steps=1200,
    ),
    "15 steps at a huge rate, Adam": classifier(
        "adam", lambda step: 0.5 if 350 <= step < 365 else 0.002, _ADAM, model=_relu, steps=1000
    ),
    "deep and narrow, Adam": classifier(
        "adam",
        warm_up(0.1, 700),
        {"rate": warm_up(0.004, 100)},
        model=_relu,
        weights=partial(mlp_weights, sizes=(64, *[32] * 5, 10)),
        steps=1200,
    ),
    "gated units, SGD": classifier(
        "sgd",
        warm_up(0.6, 700),
        {"rate": warm_up(0.01)},
        model=gated,
        weights=gated_weights,
        steps=1200,
    ),
    "residual blocks with no norm, Adam": classifier(
        "adam", warm_up(0.08, 700), _ADAM, model=residual, weights=residual_weights, steps=1200
    ),
    "squared hinge, SGD": classifier(
        "sgd", warm_up(0.3, 600), {"rate": warm_up(0.02)}, squared_hinge, _relu, steps=1000
    ),
}

HEALTHY = {
    "triangular cycles, SGD": classifier(
        "sgd", lambda step: 0.01 + 0.25 * (1 - abs(step % 400 / 200 - 1)), steps=1200
    ),
    "one cycle, transformer": transformer(one_cycle(0.02, 1000), steps=1000),
    "label smoothing from step 500": classifier(
        "adam",
        constant(0.004),
        batch=changed(range(500, 1000), lambda rng, x, y: (x, 0.7 * y + 0.03)),
        steps=1000,
    ),
    "classes come in turn": classifier("adam", constant(0.005), batch=classes_in_turn, steps=900),
    "a helper's head is retired": own_loss(with_helper, until(400)),
    "the head alone, on noisy inputs": own_loss(
        head_alone_later, until(400, lambda rng, x, y: (x + rng.normal(0, 0.6, x.shape), y))
    ),
}
