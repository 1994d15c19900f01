"""The time and memory of one diagnosis on a transformer: python benchmarks/diagnosis.py

Each measurement runs in a process of its own. A step's memory is the rise of the process's peak
resident size over its size before the model was built, so it includes the state.
"""

import logging
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

LAYERS, WIDTH, HEADS, VOCABULARY, ROWS, LENGTH = 6, 256, 4, 1024, 8, 128
BAD_ROW = 5


def batch(seed, fault=None):
    """Each row has a gain. 0 fails in the backward pass, and -1 in the forward pass."""
    tokens = np.random.default_rng(seed).integers(VOCABULARY, size=(ROWS, LENGTH))
    gain = np.ones((ROWS, 1, 1), np.float32)
    gain[BAD_ROW] = {None: 1, "backward": 0, "forward": -1}[fault]
    return tokens, gain


def torch_run():
    import torch
    from torch import nn

    from lastgood.torch import Guard

    yield
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)
    body = nn.TransformerEncoder(layer, LAYERS)
    model = nn.ModuleList([nn.Embedding(VOCABULARY, WIDTH), body, nn.Linear(WIDTH, VOCABULARY)])
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        tokens, gain = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        hidden = torch.sqrt((1 + model[0](tokens).square()) * gain)
        loss = nn.functional.cross_entropy(model[2](model[1](hidden)).mT, tokens)
        loss.backward()
        optimizer.step()
        return loss

    yield sum(weight.numel() for weight in model.parameters()), step
    guard = Guard(tempfile.mkdtemp(), model, optimizer, every_n_train_steps=0)
    yield guard, guard.wrap(step)


def flax_run():
    import flax.linen as nn
    import jax
    import optax

    from lastgood.flax import Guard

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens, gain):
            x = jax.numpy.sqrt((1 + nn.Embed(VOCABULARY, WIDTH)(tokens) ** 2) * gain)
            for _ in range(LAYERS):
                x += nn.MultiHeadAttention(HEADS)(nn.LayerNorm()(x))
                x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
            return nn.Dense(VOCABULARY)(x)

    yield
    tx, params = optax.adamw(1e-3), jax.jit(Transformer().init)(jax.random.key(0), *batch(0))
    state = [{"params": params, "opt": tx.init(params)}]

    @jax.jit
    def step(state, batch):
        def loss_fn(params):
            logits = Transformer().apply(params, *batch)
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[0]).mean()

        loss, grads = jax.value_and_grad(loss_fn)(state["params"])
        updates, opt = tx.update(grads, state["opt"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss

    def stepping(fn):
        def run(batch):
            state[0], _ = jax.block_until_ready(fn(state[0], batch))

        return run

    yield sum(leaf.size for leaf in jax.tree.leaves(params)), stepping(step)
    guard = Guard(tempfile.mkdtemp(), every_n_train_steps=0)
    yield guard, stepping(guard.wrap(step))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def seconds(step, data):
    began = time.perf_counter()
    step(data)
    return time.perf_counter() - began


def measure(framework, fault):
    logging.disable()
    stages = {"torch": torch_run, "flax": flax_run}[framework]()
    next(stages)
    base = peak_megabytes()
    size, step = next(stages)
    step_time = min(seconds(step, batch(seed)) for seed in range(4))
    step_memory = peak_megabytes() - base
    guard, guarded = next(stages)
    guarded(batch(4))
    failed = seconds(guarded, batch(5, fault))
    memory, origin = peak_megabytes() - base, guard.last_incident.origin
    assert (origin.phase, origin.op[:4], origin.rows) == (fault, "sqrt", (BAD_ROW,)), origin
    print(
        f"{framework:5} {fault:8} {size / 1e6:.1f}M parameters: {failed:.1f} s, or "
        f"{failed / step_time:.0f} steps; {memory / step_memory:.2f} x {step_memory:.0f} MB"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        for framework in ("torch", "flax"):
            for fault in ("forward", "backward"):
                subprocess.run([sys.executable, __file__, framework, fault], check=True)
