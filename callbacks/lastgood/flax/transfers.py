"""A user's `jax_transfer_guard` is for their own code, and not for the guard's."""

from contextlib import AbstractContextManager, nullcontext

import jax

_UNGUARDED = nullcontext()


def transfers_allowed() -> AbstractContextManager[object]:
    """A block for the guard's own work. It costs next to nothing if no transfer guard is set."""
    config = jax.config
    is_set = (
        config.jax_transfer_guard_host_to_device  # type: ignore[attr-defined]
        or config.jax_transfer_guard_device_to_host  # type: ignore[attr-defined]
        or config.jax_transfer_guard_device_to_device  # type: ignore[attr-defined]
    )
    return jax.transfer_guard("allow") if is_set else _UNGUARDED
