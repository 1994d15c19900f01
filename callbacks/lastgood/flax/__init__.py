"""The guard for Flax, and for any JAX training loop."""

from lastgood.core.extras import require_extra

require_extra("flax", "jax", "flax", "optax", "orbax.checkpoint")

from lastgood.flax.debugging import diagnose, rerun  # noqa: E402
from lastgood.flax.gradient_check import checked  # noqa: E402
from lastgood.flax.guard import Guard  # noqa: E402
from lastgood.flax.hook.record import health  # noqa: E402
from lastgood.flax.hook.train_state import TrainState  # noqa: E402
from lastgood.flax.hook.transformation import skip_nonfinite  # noqa: E402

__all__ = ["Guard", "TrainState", "checked", "diagnose", "health", "rerun", "skip_nonfinite"]
