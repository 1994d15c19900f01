"""The guard for Flax, and for any JAX training loop."""

from lastgood.run.extras import require_extra

require_extra("flax", "jax", "flax", "optax", "orbax.checkpoint")

from lastgood.flax.gradients import checked  # noqa: E402
from lastgood.flax.guard import Guard  # noqa: E402

__all__ = ["Guard", "checked"]
