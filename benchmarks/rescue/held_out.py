"""Runs that were written after the thresholds were fixed, and that no threshold was tuned on."""

from dataclasses import replace
from functools import partial

from benchmarks.rescue import models
from benchmarks.rescue.models import cross_entropy, log_softmax, mlp, mlp_weights, relu
from benchmarks.rescue.workloads import (
    changed,
    classifier,
    constant,
    digits,
    restarts,
    transformer,
    warm_up,
)


def with_mixup_later(rng, step):
    x, y = digits(rng, step)
    share = rng.beta(1, 1, (len(x), 1)) if step >= 500 else 1
    return share * x + (1 - share) * x[::-1], share * y + (1 - share) * y[::-1]


def partly_labelled(rng, step):
    """100 labelled digits, and two views of others, whose term is ramped up."""
    unlabelled, _ = digits(rng, step)
    views = (unlabelled + rng.normal(0, noise, unlabelled.shape) for noise in (0.05, 0.4))
    return *digits(rng, step, among=100), *views, 2 * min(1, step / 600)


def self_training(xp, w, batch):
    x, y, weak, strong, weight = batch
    guess = models.stop_gradient(xp, xp.exp(log_softmax(xp, 2 * mlp(xp, w, weak))))
    unlabelled = cross_entropy(xp, mlp(xp, w, strong), guess)
    return cross_entropy(xp, mlp(xp, w, x), y) + weight * unlabelled


_adam = classifier("adam", constant(0.002), steps=1200)

DIVERGING = {
    "slow decay, RNN under Adam": classifier(
        "adam",
        warm_up(0.06, 1000),
        {"rate": warm_up(0.002, 100)},
        model=models.rnn,
        weights=models.rnn_weights,
        steps=1500,
    ),
    "hot start, deep MLP under Adam": classifier(
        "adam",
        constant(0.08),
        {"rate": constant(0.002)},
        model=partial(mlp, activation=relu),
        weights=partial(mlp_weights, sizes=(64, 96, 96, 96, 96, 10)),
        steps=1200,
    ),
    "three batches of raw bytes, SGD": classifier(
        "sgd",
        constant(0.1),
        {"batch": digits},
        model=partial(mlp, activation=relu),
        batch=changed(range(420, 423), lambda rng, x, y: (255 * x, y[::-1])),
        steps=900,
    ),
}

HEALTHY = {
    "warm restarts, transformer": transformer(restarts(0.01, 300), steps=1200),
    "mixup from step 500": replace(_adam, batch=with_mixup_later, rate=constant(0.005)),
    "self-training": replace(_adam, batch=partly_labelled, losses={"": self_training}),
}
