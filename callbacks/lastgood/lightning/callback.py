"""The public face of the Lightning guard."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lastgood.core import arguments
from lastgood.core.errors import TrainingHalted, check_format
from lastgood.core.incident import Incident
from lastgood.core.policy import Policy
from lastgood.lightning.base import AnyCallback
from lastgood.lightning.fit import FitEngine
from lastgood.lightning.gate import Gate
from lastgood.run.settings import checked_settings
from lastgood.store import runs
from lastgood.torch.engine import require_one_process

FORMAT = 1
_UNSUPPORTED = ("DeepSpeed", "FSDP", "ModelParallel", "XLA")


class LastGood(AnyCallback):
    """Checks every step of a Trainer's run, keeps its last finite state, and gates its saves.

    Args:
        dirpath: The folder for checkpoints and the incident journal. By default `lastgood` in the
            Trainer's `default_root_dir`.
        policy: When to skip, roll back and halt. By default `Policy()`.
        diagnose: Whether an incident may be traced to its origin.
        ignore: `fnmatch` patterns for tensors that may hold NaN or Inf.
        every_n_train_steps: Attempts between checkpoints. None: timed to cost under about 1% of
            the run. 0: no periodic ones.
        keep: How many checkpoints stay, besides the newest confirmed one.
        on_incident: Called with each `Incident` once it is journaled.
        resume: Resume from the newest checkpoint in `dirpath`, if `fit` is given no `ckpt_path`.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        policy: Policy | None = None,
        diagnose: bool = True,
        ignore: Sequence[str] = (),
        every_n_train_steps: int | None = None,
        keep: int = 3,
        on_incident: Callable[[Incident], Any] | None = None,
        resume: bool = False,
    ) -> None:
        self._settings = checked_settings(
            policy, diagnose, ignore, every_n_train_steps, keep, on_incident
        )
        self._root = None if dirpath is None else runs.locate(dirpath)
        self._resume = arguments.flag("resume", resume)
        self._engine: FitEngine | None = None
        self._loaded: dict[str, Any] = {}

    @property
    def step(self) -> int:
        """The index of the next attempt. Rejected ones count."""
        return self._engine.run.step if self._engine else 0

    @property
    def last_incident(self) -> Incident | None:
        """The last attempt's incident, from `on_train_batch_end` on. None if it was healthy."""
        return self._engine.run.last_incident if self._engine else None

    @property
    def state_key(self) -> str:
        return "LastGood"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        _require_supported(trainer)
        # A dry run writes nothing, or it would become the folder's newest run.
        root = self._root or Path(runs.locate(trainer.default_root_dir), "lastgood")
        folder = None if trainer.fast_dev_run else runs.writable(root)
        engine = self._engine
        if not (engine and engine.trainer is trainer and engine.module is pl_module):
            engine = self._engine = FitEngine(folder, self._settings, trainer, self)
        self._loaded = {}
        engine.attach()
        engine.internals.wrap(engine.hooks, restore=self._restore)
        Gate(trainer, engine.run)

    def state_dict(self) -> dict[str, Any]:
        engine = self._engine
        if engine is None or not engine.run.started:
            return self._loaded
        return {"format": FORMAT, "guard": engine.run.dump(), "position": engine.position.dump()}

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._engine:
            self._engine.position.amend(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Not `load_state_dict`, which sees no loops, nor a checkpoint without our state."""
        engine = self._engine
        if engine is None or not engine.restoring:
            return
        self._loaded = checkpoint["callbacks"].get(self.state_key, {})
        if self._loaded:
            check_format(self._loaded.get("format"), FORMAT, "LastGood's state in this checkpoint")
            engine.run.load(self._loaded["guard"])
        engine.position.load(self._loaded.get("position"), checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._engine:
            self._engine.start()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._engine:
            self._engine.tape.add(batch, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._engine and self._engine.attempt:
            self._engine.attempt.add_loss(loss, backward=True)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        engine = self._engine
        if engine and engine.attempt and pl_module.automatic_optimization and _clips(trainer):
            engine.attempt.read_gradients()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._engine and self._engine.active and self._engine.position.stage == "batch":
            self._engine.position.stage = "validated"

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._engine:
            self._engine.position.stage = "epoch"

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._engine and self._engine.active:
            self._engine.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._engine is None:
            return
        try:
            if self._engine.active and not isinstance(exception, TrainingHalted):
                self._engine.interrupt()
        finally:
            self._engine.detach()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._engine and stage == "fit":
            self._engine.detach()

    def _restore(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        engine = self._engine
        assert engine is not None
        root = engine.run.record.root
        # After a `fit` that ran to its end, the next goes on from the weights in memory.
        if self._resume and root and not engine.ended:
            path = _resume_path(engine.trainer, path, root)
        engine.restoring = True
        try:
            original(path, *args, **kwargs)
        finally:
            engine.restoring = False


def _resume_path(trainer: Any, path: Any, root: Path) -> Any:
    """A path that the user passed wins. Of ours and one that Lightning chose, the newer does."""
    automatic = [getattr(callback, "ckpt_path", None) for callback in trainer.checkpoint_callbacks]
    if path and not (os.path.basename(path).startswith("hpc_ckpt_") or path in automatic):
        return path
    ours = runs.latest(root)
    return max(filter(None, (ours, path)), key=os.path.getmtime, default=None)


def _clips(trainer: Any) -> bool:
    """Whether anything may change the gradients between this callback's hook and the update."""
    module = type(trainer.lightning_module)
    hooks = module.configure_gradient_clipping, module.on_before_optimizer_step
    stock = all(hook.__module__.startswith(("lightning.", "pytorch_lightning.")) for hook in hooks)
    return bool(trainer.gradient_clip_val) or not stock


def _require_supported(trainer: Any) -> None:
    require_one_process(trainer.world_size)
    for kind in type(trainer.strategy).__mro__:
        if any(word in kind.__name__ for word in _UNSUPPORTED):
            raise NotImplementedError(
                f"lastgood cannot guard {kind.__name__}, which keeps the weights or makes the "
                "update out of its sight. Use the default strategy, or train without LastGood."
            )
