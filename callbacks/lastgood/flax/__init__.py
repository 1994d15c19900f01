"""The guard for Flax, and for any JAX training loop."""

from lastgood.core.extras import importing_extra

with importing_extra("flax", "jax", "flax", "optax", "orbax.checkpoint"):
    from lastgood.flax.debugging import diagnose, rerun
    from lastgood.flax.guard import Guard
    from lastgood.flax.hook.record import health
    from lastgood.flax.hook.train_state import TrainState
    from lastgood.flax.hook.transformation import checked, skip_nonfinite

__all__ = ["Guard", "TrainState", "checked", "diagnose", "health", "rerun", "skip_nonfinite"]
