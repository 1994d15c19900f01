"""The guard for Flax, and for any JAX training loop."""

from lastgood.core.extras import require_extra

require_extra("flax", "jax", "flax", "optax", "orbax.checkpoint")

from lastgood.flax.gradient_check import checked  # noqa: E402
from lastgood.flax.guard import Guard  # noqa: E402

__all__ = ["Guard", "checked"]
