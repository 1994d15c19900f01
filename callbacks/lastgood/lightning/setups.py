"""What a Trainer's set-up means for the guard: its strategy, and the objects that it trains."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LRScheduler

from lastgood.lightning import _compat
from lastgood.runtime.capture import Capture
from lastgood.runtime.patching import Patches
from lastgood.storage.folder import Folder
from lastgood.storage.schema import LIGHTNING_STATE_KEY
from lastgood.torch import averages, derived, unsupported
from lastgood.torch.capture import entries
from lastgood.torch.inventory import TorchInventory
from lastgood.torch.optimizers import weights_of
from lastgood.torch.state import Stateful, TrainingState

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import Strategy

# The key under which each sharding strategy looks for the model in a folder of shards.
_MODEL_KEYS = {"ModelParallelStrategy": "state_dict", "FSDPStrategy": "model"}


def require_supported(trainer: "Trainer", root: Folder | None) -> None:
    strategy = trainer.strategy
    unsupported.require_visible_update([strategy])
    if sharded_model_key(strategy) and root and root.path is None:
        raise NotImplementedError(
            f"{type(strategy).__name__} resumes from a filesystem only, and not from {root}. Give "
            "LastGood a folder that all ranks share."
        )
    _compat.require_patchable(trainer)


def training_state(trainer: "Trainer", module: "LightningModule") -> TrainingState:
    configured: list[Stateful] = [config.scheduler for config in trainer.lr_scheduler_configs]
    own: list[Stateful] = [
        value
        for value in vars(module).values()
        if isinstance(value, LRScheduler) and value not in configured
    ]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return TrainingState(
        {"": module},
        trainer.optimizers,
        schedulers=configured + own,
        hand_stepped=own if module.automatic_optimization else configured + own,
        scalers=[scaler] if scaler is not None and scaler.is_enabled() else [],
        ema=averages.find(module, _compat.callbacks(trainer)),
        helpers=_compat.callbacks(trainer),
        wrappers=[module if trainer.model is None else trainer.model],
    )


@contextmanager
def keeping_loaded_state(
    trainer: "Trainer", inventory: TorchInventory, attributes: Iterable[str]
) -> Iterator[None]:
    """Takes back what the block does to all that came from a checkpoint.

    Args:
        attributes: Those of the module that loading the checkpoint has set.
    """
    index = inventory.index()
    callbacks = (c for c in _compat.callbacks(trainer) if c.state_key != LIGHTNING_STATE_KEY)
    owners = [*index.state.schedulers, *callbacks, _compat.datamodule(trainer)]
    before = inventory.copy_or_not(
        lambda to: [
            *inventory.trained(to),
            *inventory.carried(index, to),
            *(entries.OwnStateDict("", owner) for owner in owners if owner is not None),
            *(entries.attribute(trainer.lightning_module, name, to) for name in attributes),
        ],
        "host",
    )
    strategy = trainer.strategy
    optimizers, schedulers = strategy.optimizers, strategy.lr_scheduler_configs
    try:
        yield
    finally:
        strategy.optimizers, strategy.lr_scheduler_configs = optimizers, schedulers
        before.restore()


def forget_removed_checkpoints(trainer: "Trainer") -> None:
    """After a rollback. One from the abandoned steps may have taken the place of an older best."""
    saver: Any
    for saver in filter(derived.has_scores, trainer.checkpoint_callbacks):
        known = getattr(saver, "best_k_models", {})
        kept = {path: score for path, score in known.items() if saver.file_exists(path, trainer)}
        if len(kept) < len(known):
            ranked = sorted(kept, key=kept.__getitem__, reverse=saver.mode == "max") or [""]
            saver.best_k_models = kept
            saver.best_model_path, saver.kth_best_model_path = ranked[0], ranked[-1]
            saver.best_model_score = kept.get(ranked[0])
            saver.kth_value = kept.get(ranked[-1], saver.kth_value)


def sharded_model_key(strategy: "Strategy") -> str | None:
    """None if every rank holds the whole state."""
    return next(filter(None, map(_MODEL_KEYS.get, _compat.class_names(strategy))), None)


@contextmanager
def dumping_shards(strategy: "Strategy") -> Iterator[None]:
    """Keeps the strategy from gathering the state, and from changing it.

    To save an optimizer that has no state yet, PyTorch steps it with zero gradients.
    """
    stateless = [optimizer for optimizer in strategy.optimizers if not optimizer.state]
    weights = [weight for optimizer in stateless for weight in weights_of(optimizer)]
    moments = (entries.moments(optimizer, "device") for optimizer in stateless)
    before = Capture([*moments, entries.Gradients("", weights)])
    for weight in weights:
        weight.grad = None
    try:
        with Patches() as patches:
            _compat.keep_sharded(strategy, patches)
            yield
    finally:
        before.restore()
