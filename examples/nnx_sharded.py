"""Sharded NNX training with an Orbax manager of its own: python nnx_sharded.py [FOLDER [STEPS]]

With no accelerator it runs on four CPU devices. Stop it and start it again, and it resumes.
"""

import sys
from pathlib import Path

import digits
import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import AxisType

from lastgood.flax import Guard, skip_nonfinite

jax.config.update("jax_num_cpu_devices", 4)
folder = Path(sys.argv[1] if sys.argv[1:] else "runs/sharded").absolute()
batches = digits.batches()[: int(sys.argv[2]) if sys.argv[2:] else None]
shape = (2, jax.device_count() // 2) if jax.device_count() > 1 else (1, 1)
mesh = jax.make_mesh(shape, ("data", "model"), (AxisType.Auto,) * 2)


def split(*axes):
    return nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)


@nnx.jit
def build():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(64, 128, kernel_init=split(None, "model"), rngs=rngs),
        nnx.relu,
        nnx.Linear(128, 10, kernel_init=split("model", None), rngs=rngs),
    )
    return model, nnx.Optimizer(model, skip_nonfinite(optax.adam(3e-3)), wrt=nnx.Param)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, images, labels):
    def loss_fn(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


options = ocp.CheckpointManagerOptions(save_interval_steps=50, max_to_keep=2)
with (
    jax.set_mesh(mesh),
    Guard(folder / "guard") as guard,
    guard.protect(ocp.CheckpointManager(folder / "own", options=options)) as manager,
):
    model, optimizer = guard.restore(*build())
    print(f"training from step {guard.step}")
    step = guard.wrap(nnx.cached_partial(train_step, model, optimizer))
    for _, batch in guard.steps(batches):
        step(*jax.device_put(batch, jax.P("data")))
        manager.save(guard.step, args=ocp.args.StandardSave(nnx.state(model)))

    print(f"the first kernel is on {len(model.layers[0].kernel[...].sharding.device_set)} devices")
    print(f"test accuracy {digits.accuracy(model):.3f}")
