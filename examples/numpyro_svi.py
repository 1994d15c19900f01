"""NumPyro SVI in one compiled loop, in place of `svi.run`: python numpyro_svi.py [FOLDER]

The variance has a Normal prior, so the guide sometimes draws a negative one, and the loss is NaN.
"""

import sys

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoNormal

import lastgood
from lastgood.flax import Guard

STEPS = 2000


def model(readings):
    mean = numpyro.sample("mean", dist.Normal(0.0, 10.0))
    variance = numpyro.sample("variance", dist.Normal(1.0, 1.0))
    with numpyro.plate("readings", len(readings)):
        numpyro.sample("reading", dist.Normal(mean, jnp.sqrt(variance)), obs=readings)


readings = 3.0 + 0.5 * jax.random.normal(jax.random.key(0), (10,))
guide = AutoNormal(model, init_loc_fn=init_to_value(values={"mean": 0.0, "variance": 1.0}))
svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())

folder = sys.argv[1] if sys.argv[1:] else "runs/svi"
with Guard(folder) as guard:
    state = guard.restore(svi.init(jax.random.key(1), readings))
    state, losses = guard.scan(
        lambda s, _: svi.update(s, readings), state, length=STEPS - guard.step
    )

mean = guide.median(svi.get_params(state))["mean"]
print(f"{len(lastgood.incidents(folder))} incidents in {STEPS} steps")
print(f"posterior mean {mean:.2f}, sample mean {readings.mean():.2f}")
