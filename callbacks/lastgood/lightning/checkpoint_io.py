"""The guard's own checkpoints in Lightning's formats, and its part in the Trainer's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fsspec

from lastgood.core.errors import check_format
from lastgood.lightning import _compat, ema, strategies
from lastgood.report import text
from lastgood.runtime.protocols import PreparedSave
from lastgood.torch.checkpoint import files, sharded

if TYPE_CHECKING:
    from lastgood.lightning.fit_loop import FitEngine

FORMAT = 1
_ENTRY = "state.ckpt"


class LightningCheckpointIO:
    def __init__(self, engine: "FitEngine", callback: Any) -> None:
        self._engine = engine
        self._trainer = engine.trainer
        self._callback = callback
        self._ranks: list[dict[str, Any]] | None = None
        self._blank: list[int] = []

    def state(self) -> dict[str, Any]:
        """The callback's part. It has the other ranks' places only where all ranks are saving."""
        engine, optimizers = self._engine, self._trainer.optimizers
        return {
            "format": FORMAT,
            "guard": engine.run.dump(),
            "processes": engine.run.team.size,
            "ranks": self._ranks or [{"position": engine.position.dump()}],
            "blank": self._blank or [i for i, o in enumerate(optimizers) if not o.state],
        }

    def load(self, state: dict[str, Any], checkpoint: dict[str, Any]) -> None:
        run, position = self._engine.run, self._engine.position
        if not state:
            position.load(None, checkpoint)
            return
        check_format(state.get("format"), FORMAT, "LastGood's state in this checkpoint")
        run.load(state["guard"])
        self._blank = state["blank"]
        ranks, team = state["ranks"], run.team
        if state["processes"] != team.size:
            run.warn(text.OTHER_WORLD, state["processes"], team.size)
        elif len(ranks) != team.size:
            run.warn("This resume may not be exact: the checkpoint has only rank 0's place.")
        own = ranks[team.rank] if len(ranks) == team.size == state["processes"] else None
        if own and own.get("loaders"):
            _compat.set_loader_states(checkpoint, own["loaders"])
        position.load((own or ranks[0])["position"], checkpoint, own is not None)

    def blank_again(self) -> None:
        """A sharded checkpoint has a made-up state for an optimizer that had not yet stepped."""
        for index in self._blank if strategies.model_key(self._trainer.strategy) else ():
            self._trainer.optimizers[index].state.clear()
        self._blank = []

    @contextmanager
    def on_all_ranks(self) -> Iterator[None]:
        engine = self._engine
        if engine.run.team.size > 1 and engine.run.started:
            self._ranks = engine.run.team.each(self._place)
        self._blank = [i for i, o in enumerate(self._trainer.optimizers) if not o.state]
        try:
            yield
        finally:
            self._ranks, self._blank = None, []

    def draft(self, detach: bool) -> PreparedSave:
        engine, strategy = self._engine, self._trainer.strategy
        if key := strategies.model_key(strategy):
            with self.on_all_ranks(), strategies.dumping_shards(strategy):
                rest = engine.internals.dump_checkpoint()
            optimizers = enumerate(rest.pop("optimizer_states"))
            parts = {key: rest.pop("state_dict")} | {f"optimizer_{i}": s for i, s in optimizers}
            return engine.sharded_draft(_ENTRY, parts, rest)
        dumped: list[dict[str, Any]] = []
        with self.on_all_ranks():
            engine.run.team.each(lambda: dumped.append(engine.internals.dump_checkpoint()))
        return engine.file_draft(_ENTRY, dumped.pop(), detach)

    def recall(self, entry: Path) -> dict[str, Any]:
        trainer, strategy = self._trainer, self._trainer.strategy
        if entry.is_dir():
            sharded.vet(entry)
            for weight in self._engine.module.parameters():
                weight.grad = None
            saved = strategy.load_checkpoint(entry, weights_only=True)
        else:
            saved = files.read(entry)
            # Weight averaging saves the average as the model, and the trained weights beside it.
            trained = saved.get("current_model_state", saved["state_dict"])
            strategy.load_model_state_dict(saved | {"state_dict": trained})
            strategy.load_optimizer_state_dict(saved)
        for config, state in zip(trainer.lr_scheduler_configs, saved["lr_schedulers"], strict=True):
            config.scheduler.load_state_dict(state)
        if precision := saved.get(type(trainer.precision_plugin).__qualname__):
            trainer.precision_plugin.load_state_dict(precision)
        for callback in ema.keepers(trainer):
            callback.on_load_checkpoint(trainer, self._engine.module, saved)
            if state := saved["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        own = saved["callbacks"][self._callback.state_key]
        self._blank = own["blank"]
        self.blank_again()
        guard: dict[str, Any] = own["guard"]
        return guard

    def resume_path(self, path: Any) -> Any:
        """The user's own path wins. Of ours and one that Lightning chose, the newer does."""
        run = self._engine.run
        automatic = [getattr(c, "ckpt_path", None) for c in self._trainer.checkpoint_callbacks]
        if path and not (os.path.basename(path).startswith("hpc_ckpt_") or path in automatic):
            return path
        found = run.record.resume_point()
        if found is None:
            return path

        def newer() -> Any:
            system, theirs = fsspec.url_to_fs(str(path))
            return system.modified(theirs).timestamp() > found[0].manifest()["time"]

        return path if path and run.team.lead(newer) else str(found[0].folder / found[1])

    def _place(self) -> dict[str, Any]:
        position = self._engine.position
        loaders = [] if self._engine.run.team.leads else position.loader_states()
        return {"position": position.dump(), "loaders": loaders}
