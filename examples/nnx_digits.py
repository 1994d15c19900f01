"""A Flax NNX run that survives a corrupt batch: python nnx_digits.py [FOLDER]"""

import sys

import digits
import optax
from flax import nnx

from lastgood.flax import Guard

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(64, 64, rngs=rngs),
    nnx.BatchNorm(64, momentum=0.9, rngs=rngs),
    nnx.relu,
    nnx.Dropout(0.1, rngs=rngs),
    nnx.Linear(64, 10, rngs=rngs),
)
optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))


@nnx.jit
def train_step(model, optimizer, metrics, images, labels):
    def loss_fn(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss)


with Guard(sys.argv[1] if sys.argv[1:] else "runs/nnx") as guard:
    guard.restore(model, optimizer, metrics)
    step = guard.wrap(train_step)
    for _, batch in guard.steps(digits.batches()):
        step(model, optimizer, metrics, *batch)

model.eval()
print(f"mean loss {metrics.compute()['loss']:.3f}")
print(f"test accuracy {digits.accuracy(model):.3f}")
