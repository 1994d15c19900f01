"""Every private attribute of Orbax that this package touches."""

from collections.abc import Callable
from typing import Any


def rankings(manager: Any) -> list[Callable[[Any], Any]]:
    """The functions by which a `CheckpointManager` ranks checkpoints on their metrics."""
    options = manager._options
    found, policies = [options.best_fn], [options.preservation_policy]
    while policies:
        policy = policies.pop()
        found.append(getattr(policy, "get_metric_fn", None))
        policies += getattr(policy, "policies", [])
    return [ranking for ranking in found if ranking]
