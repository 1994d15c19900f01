"""Runs that diverge, and healthy runs that look as if they might."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from sklearn.datasets import load_digits

from benchmarks.rescue import models
from benchmarks.rescue.models import (
    cross_entropy,
    log_softmax,
    mlp,
    mlp_weights,
    relu,
    squared_error,
)

_X, _Y = load_digits(return_X_y=True)
_X, _Y, _TRAIN = _X / 16, np.eye(10)[_Y], 1440


@dataclass(frozen=True)
class Workload:
    """`losses` maps a prefix of the weights' names to the loss that their optimizer lowers."""

    weights: Callable  # (rng)
    batch: Callable  # (rng, step)
    losses: dict[str, Callable]  # (xp, weights, batch)
    optimizer: str
    rate: Callable  # (step)
    steps: int = 800
    score: Callable | None = None  # (weights), a test accuracy
    tuned: dict = field(default_factory=dict)  # the fields of the well-tuned run

    def data(self, seed):
        rng = np.random.default_rng(seed)
        batches = (self.batch(rng, step) for step in range(self.steps))
        return [tuple(np.asarray(part, np.float32) for part in batch) for batch in batches]

    def start(self, seed):
        weights = self.weights(np.random.default_rng([seed, 1]))
        return {name: values.astype(np.float32) for name, values in weights.items()}


def warm_up(peak, over=400):
    return lambda step: peak * min(1, (step + 1) / over)


def restarts(peak, period):
    return lambda step: peak * (1 + math.cos(math.pi * (step % period) / period)) / 2


def digits(rng, step, size=32, among=_TRAIN):
    rows = rng.integers(among, size=size)
    return _X[rows], _Y[rows]


def changed(at, change):
    def batch(rng, step):
        x, y = digits(rng, step)
        return change(rng, x, y) if step in at else (x, y)

    return batch


def classifier(optimizer, rate, tuned=None, loss=cross_entropy, model=mlp, **fields):
    def score(w):
        return np.mean(model(np, w, _X[_TRAIN:]).argmax(-1) == _Y[_TRAIN:].argmax(-1))

    defaults = {"weights": partial(mlp_weights, sizes=(64, 128, 128, 10)), "batch": digits}
    return Workload(
        losses={"": lambda xp, w, batch: loss(xp, model(xp, w, batch[0]), batch[1])},
        optimizer=optimizer,
        rate=rate,
        score=score,
        tuned=tuned or {},
        **defaults | fields,
    )


_WORDS, _HALF = 16, 6
_MASK = np.triu(np.full((2 * _HALF, 2 * _HALF), -1e9), 1)


def mirrored(rng, step, size=16, typos=0.1):
    """The task is to say six words again, backwards."""
    words, wrong = rng.integers(_WORDS, size=(2, size, _HALF))
    again = np.where(rng.random(words.shape) < typos, wrong, words[:, ::-1])
    text = np.eye(_WORDS)[np.concatenate([words, words[:, -1:], again], 1)]
    return text[:, :-1], text[:, -_HALF:], _MASK


def answer(xp, w, batch):
    return models.transformer(xp, w, batch[0], batch[2])[:, -_HALF:]


def mirror_score(w):
    batch = mirrored(np.random.default_rng(99), 0, 256, typos=0)
    return np.mean(answer(np, w, batch).argmax(-1) == batch[1].argmax(-1))


def transformer(rate, tuned=None, **fields):
    return Workload(
        partial(models.transformer_weights, vocabulary=_WORDS, length=2 * _HALF),
        mirrored,
        {"": lambda xp, w, batch: cross_entropy(xp, answer(xp, w, batch), batch[1])},
        "adam",
        rate,
        score=mirror_score,
        tuned=tuned or {},
        **fields,
    )


def ring(rng, step):
    angles = rng.integers(8, size=64) * math.pi / 4
    real = 2 * np.stack([np.cos(angles), np.sin(angles)], 1) + 0.1 * rng.normal(size=(64, 2))
    return real, rng.normal(size=(64, 8))


def critic_loss(xp, w, batch):
    fake = mlp(xp, w, batch[1], relu, "gen")
    real, fake = (mlp(xp, w, x, relu, "critic") for x in (batch[0], fake))
    return (models.softplus(xp, -real) + models.softplus(xp, fake)).mean()


def generator_loss(xp, w, batch):
    fake = mlp(xp, w, batch[1], relu, "gen")
    return models.softplus(xp, -mlp(xp, w, fake, relu, "critic")).mean()


def gan(rate, steps):
    def weights(rng):
        return mlp_weights(rng, (2, 64, 64, 1), "critic") | mlp_weights(rng, (8, 64, 64, 2), "gen")

    return Workload(
        weights, ring, {"critic": critic_loss, "gen": generator_loss}, "adam", rate, steps
    )


def regression(loss, outputs, noise, optimizer, rate, steps, hidden=(64,)):
    def batch(rng, step):
        x = rng.normal(size=(16, 8))
        return x, x @ np.linspace(-1, 1, 8)[:, None] + noise(rng, (16, 1))

    losses = {"": lambda xp, w, batch: loss(xp, mlp(xp, w, batch[0]), batch[1])}
    weights = partial(mlp_weights, sizes=(8, *hidden, outputs))
    return Workload(weights, batch, losses, optimizer, rate, steps)


def gaussian(xp, outputs, y):
    mean, log_scale = outputs[:, :1], outputs[:, 1:]
    return (log_scale + 0.5 * ((y - mean) * xp.exp(-log_scale)) ** 2).mean()


def reinforce(xp, logits, one_hot):
    """A policy gradient's surrogate: its sign and size mean nothing."""
    action = xp.roll(one_hot, 1, 0) * 0.5 + one_hot * 0.5
    reward = (action * one_hot).sum(-1)
    return -((reward - 0.55) * (models.log_softmax(xp, logits) * action).sum(-1)).mean()


def noisier(rng, step):
    x, y = digits(rng, step)
    return x + rng.normal(size=x.shape) * max(step - 300, 0) / 600, y


def adapter_weights(rng):
    """A frozen network, and low-rank corrections whose second factors start at zero."""
    weights = mlp_weights(rng, (64, 128, 10))
    for layer in "01":
        inputs, outputs = weights[f"mlp{layer}_w"].shape
        weights[f"lora{layer}_down"] = rng.normal(0, inputs**-0.5, (inputs, 8))
        weights[f"lora{layer}_up"] = np.zeros((8, outputs))
    return weights


def adapted(xp, w, batch):
    merged = {f"mlp{i}_w": w[f"mlp{i}_w"] + w[f"lora{i}_down"] @ w[f"lora{i}_up"] for i in "01"}
    return cross_entropy(xp, mlp(xp, w | merged, batch[0]), batch[1])


def with_a_rare_task(xp, w, batch):
    """Where the batch says so, the outputs are to be ten pixels, in raw units."""
    x, y, rare = batch
    outputs = mlp(xp, w, x)
    pixels = squared_error(xp, 255 * outputs, 255 * x[:, 20:30])
    return rare * pixels + (1 - rare) * cross_entropy(xp, outputs, y)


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


def constant(rate):
    return lambda step: rate


def jumping(step):
    """A schedule with a typo: 100 times the rate from step 300."""
    return 0.002 if step < 300 else 0.2


_SGD, _ADAM = {"rate": warm_up(0.05)}, {"rate": constant(0.002)}
_LATER = range(600, 10**6)
_PIXELS = np.random.default_rng(0).permutation(64)

DIVERGING = {
    "squared error, SGD": classifier("sgd", warm_up(1.0), _SGD, squared_error),
    "cross-entropy, SGD": classifier("sgd", warm_up(1.0), {"rate": warm_up(0.1)}),
    "transformer, Adam": transformer(warm_up(0.1, 800), {"rate": warm_up(0.005, 100)}, steps=1500),
    "ReLU RNN, SGD": classifier(
        "sgd",
        warm_up(0.3, 800),
        {"rate": warm_up(0.02)},
        model=models.rnn,
        weights=models.rnn_weights,
        steps=2000,
    ),
    "jump in the rate, Adam": classifier(
        "adam", jumping, _ADAM, model=partial(mlp, activation=relu)
    ),
    "hot start, Adam": classifier(
        "adam", constant(0.3), _ADAM, model=partial(mlp, activation=relu)
    ),
    "five batches 50 times too large, SGD": classifier(
        "sgd",
        constant(0.05),
        {"batch": digits},
        model=partial(mlp, activation=relu),
        batch=changed(range(500, 505), lambda rng, x, y: (50 * x + 50, y)),
    ),
    "one batch 10,000 times too large, SGD": classifier(
        "sgd",
        warm_up(0.05),
        {"batch": digits},
        batch=changed([500], lambda rng, x, y: (x * 1e4, y[::-1])),
    ),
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

_adam = classifier("adam", constant(0.002), steps=1500)
_sgd = classifier("sgd", constant(0.05), steps=1500)
HEALTHY = {
    "batches of one, SGD": replace(_sgd, batch=partial(digits, size=1), rate=constant(0.003)),
    "batches of two, Adam": replace(_adam, batch=partial(digits, size=2)),
    "warm-up": transformer(warm_up(0.005, 600), steps=1000),
    "cosine restarts": replace(_sgd, rate=restarts(0.2, 300)),
    "GAN": gan(constant(0.001), 2000),
    "loss near zero, Adam": replace(_adam, batch=partial(digits, among=100), rate=constant(0.01)),
    "loss at zero, SGD": regression(
        squared_error, 1, lambda rng, shape: 0, "sgd", constant(0.02), 1000, hidden=()
    ),
    "negative loss": regression(
        gaussian, 2, lambda rng, shape: rng.normal(0, 0.02, shape), "adam", constant(0.003), 1500
    ),
    "heavy-tailed targets": regression(
        squared_error, 1, lambda rng, shape: rng.standard_t(3, shape), "adam", constant(0.003), 1500
    ),
    "policy gradient": classifier("adam", constant(0.001), loss=reinforce, steps=1000),
    "new data: other pixels": replace(
        _sgd, batch=changed(_LATER, lambda r, x, y: (x[:, _PIXELS], y))
    ),
    "new data: other labels": replace(
        _adam, batch=changed(_LATER, lambda r, x, y: (x, y[:, ::-1]))
    ),
    "new data: random labels": replace(
        _adam, batch=changed(_LATER, lambda rng, x, y: (x, rng.permutation(y)))
    ),
    "new data: targets 10 times larger": classifier(
        "adam",
        constant(0.002),
        loss=squared_error,
        batch=changed(_LATER, lambda rng, x, y: (x, 10 * y)),
        steps=1000,
    ),
    "GAN, high rate": gan(constant(0.005), 1000),
    "curriculum": replace(_adam, batch=noisier),
    "LoRA, with a curriculum": Workload(
        adapter_weights, noisier, {"lora": adapted}, "adam", warm_up(0.005, 100)
    ),
    "a rare task with a large loss": replace(
        _adam,
        batch=lambda rng, step: (*digits(rng, step), step % 20 == 19),
        losses={"": with_a_rare_task},
    ),
    "warm restarts, transformer": transformer(restarts(0.01, 300), steps=1200),
    "mixup from step 500": replace(_adam, steps=1200, batch=with_mixup_later, rate=constant(0.005)),
    "self-training": replace(_adam, steps=1200, batch=partly_labelled, losses={"": self_training}),
}

# Two rollbacks that the rate did not cause, and rates that stay too high for good.
_BURSTS = {*range(160, 166), *range(330, 336)}
LONG = {
    "a passing fault, low rate": classifier(
        "sgd",
        constant(0.001),
        batch=changed(_BURSTS, lambda rng, x, y: (x * 1e9, y[::-1])),
        steps=6000,
    ),
    **{name: replace(workload, steps=6000) for name, workload in list(DIVERGING.items())[:5]},
}
