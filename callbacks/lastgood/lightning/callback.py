"""The public face of the Lightning guard."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lastgood.core import arguments
from lastgood.core.errors import TrainingHalted
from lastgood.core.incident import Incident
from lastgood.core.options import validate_options
from lastgood.core.policy import Policy
from lastgood.lightning import strategies
from lastgood.lightning.base import AnyCallback
from lastgood.lightning.fit_loop import FitEngine
from lastgood.lightning.save_gate import SaveGate
from lastgood.storage import runs
from lastgood.torch.checkpoint import sharded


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
        low_memory: Keep no second copy of the state on the device, at a cost when a step fails.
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
        low_memory: bool = False,
        resume: bool = False,
    ) -> None:
        self._settings = validate_options(
            policy, diagnose, ignore, every_n_train_steps, keep, on_incident, low_memory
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
        root = self._root or runs.locate(trainer.default_root_dir) / "lastgood"
        # A dry run writes nothing, or it would become the folder's newest run.
        folder = None if trainer.fast_dev_run else root
        strategies.require_supported(trainer.strategy, folder)
        engine = self._engine
        if engine:
            engine.detach()
        if not (engine and engine.trainer is trainer and engine.module is pl_module):
            engine = self._engine = FitEngine(folder, self._settings, trainer, self)
        if engine.run.team.size != trainer.world_size:
            raise NotImplementedError(
                f"lastgood cannot guard {type(trainer.strategy).__name__}: its processes are "
                "not those of torch.distributed, so they could not agree on a step."
            )
        self._loaded = {}
        engine.attach()
        engine.run.record.lock()
        engine.internals.wrap(engine.hooks, restore=self._restore)
        SaveGate(trainer, engine.run, engine.checkpoints.on_all_ranks)

    def state_dict(self) -> dict[str, Any]:
        engine = self._engine
        return engine.checkpoints.state() if engine and engine.run.started else self._loaded

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._engine:
            self._engine.position.amend(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Not `load_state_dict`, which sees no loops, nor a checkpoint without our state."""
        engine = self._engine
        if engine is None or not engine.restoring:
            return
        self._loaded = checkpoint["callbacks"].get(self.state_key, {})
        engine.checkpoints.load(self._loaded, checkpoint)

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
            self._engine.attempt.findings.add_loss(loss, backward=True)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        engine = self._engine
        if engine and engine.attempt and pl_module.automatic_optimization and _clips(trainer):
            engine.attempt.findings.read_gradients()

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
            path = engine.checkpoints.resume_path(path)
        if path and Path(path, ".metadata").exists() and kwargs.get("weights_only") is not False:
            sharded.vet(Path(path))
        engine.restoring = True
        try:
            original(path, *args, **kwargs)
        finally:
            engine.restoring = False


def _clips(trainer: Any) -> bool:
    """Whether anything may change the gradients between this callback's hook and the update."""
    module = type(trainer.lightning_module)
    hooks = module.configure_gradient_clipping, module.on_before_optimizer_step
    stock = all(hook.__module__.startswith(("lightning.", "pytorch_lightning.")) for hook in hooks)
    return bool(trainer.gradient_clip_val) or not stock
