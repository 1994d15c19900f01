"""Every private attribute of Orbax and JAX that this package touches."""

from collections.abc import Callable
from typing import Any

from jax._src import distributed


def barrier(name: str, seconds: float) -> None:
    """Raises if a process is late, which a collective on the devices cannot do."""
    client: Any = distributed.global_state.client
    client.wait_at_barrier(name, int(1000 * seconds))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a `scan` primitive's operands are constants, and how many are carried."""
    if "num_consts" in params:  # before JAX 0.11
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def is_collective(manager: Any) -> bool:
    """Whether every process takes part in a `CheckpointManager`'s saves."""
    return manager._options.multiprocessing_options.active_processes is None


def rankings(manager: Any) -> list[Callable[[Any], Any]]:
    """The functions by which a `CheckpointManager` ranks checkpoints on their metrics."""
    options = manager._options
    found, policies = [options.best_fn], [options.preservation_policy]
    while policies:
        policy = policies.pop()
        found.append(getattr(policy, "get_metric_fn", None))
        policies += getattr(policy, "policies", [])
    return [ranking for ranking in found if ranking]
