"""What each of Lightning's strategies means for the guard."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lastgood.lightning import _compat
from lastgood.storage.folder import Folder
from lastgood.torch.state import weights_of
from lastgood.torch.undo import saved_state

_UNSUPPORTED = ("DeepSpeed", "XLA")
# The key under which each sharding strategy looks for the model in a folder of shards.
_MODEL_KEYS = {"ModelParallelStrategy": "state_dict", "FSDPStrategy": "model"}


def require_supported(strategy: Any, root: Folder | None) -> None:
    for name in _names(strategy):
        if any(word in name for word in _UNSUPPORTED):
            raise NotImplementedError(
                f"lastgood cannot guard {name}, which makes the update out of its sight. Use "
                "another strategy, or train without LastGood."
            )
    if model_key(strategy) and root and root.path is None:
        raise NotImplementedError(
            f"{type(strategy).__name__} resumes from a filesystem only, and not from {root}. Give "
            "LastGood a folder that all ranks share."
        )


def model_key(strategy: Any) -> str | None:
    """None if every rank holds the whole state."""
    return next((_MODEL_KEYS[name] for name in _names(strategy) if name in _MODEL_KEYS), None)


def flattens_weights(strategy: Any) -> bool:
    return "FSDPStrategy" in _names(strategy)


@contextmanager
def dumping_shards(strategy: Any) -> Iterator[None]:
    """Keeps the strategy from gathering the state, and from changing it.

    To save an optimizer that has no state yet, PyTorch steps it with zero gradients.
    """
    blank = [optimizer for optimizer in strategy.optimizers if not optimizer.state]
    weights = [(w, w.grad) for optimizer in blank for w in weights_of(optimizer)]
    before = saved_state.SavedGroup(
        *(saved_state.SavedOptimizerState(optimizer, "device") for optimizer in blank)
    )
    for weight, _ in weights:
        weight.grad = None
    try:
        with _compat.sharded_checkpoints(strategy):
            yield
    finally:
        before.restore()
        for weight, gradient in weights:
            weight.grad = gradient


def _names(strategy: Any) -> list[str]:
    return [kind.__name__ for kind in type(strategy).__mro__]
