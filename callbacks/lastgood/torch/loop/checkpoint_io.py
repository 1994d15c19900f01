"""The plain guard's checkpoint: one file, or for a sharded state a folder."""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lastgood.core.errors import check_format
from lastgood.report import text
from lastgood.report.resume import Framework
from lastgood.runtime.controller import Controller
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave
from lastgood.storage import layout
from lastgood.storage.schema import (
    FORMAT,
    ShardedTensorMark,
    StoredGuard,
    TorchCheckpoint,
    TorchRank,
)
from lastgood.torch import _compat, dtensor, tree
from lastgood.torch.checkpoint import files, sharded
from lastgood.torch.checkpoint.saves import SavePreparer
from lastgood.torch.hyperparameters import Hyperparameters
from lastgood.torch.loop.data_position import DataPosition
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.optimizers import weights_of
from lastgood.torch.state import Stateful, TensorIndex
from lastgood.torch.tree import KeyPath
from lastgood.torch.undo.saved_state import StateSnapshot


class LoopCheckpointIO:
    """Saves and loads a hand-written loop's objects, and each rank's position in its data."""

    framework: Framework = "torch"

    def __init__(
        self,
        objects: LoopObjects,
        position: DataPosition,
        comm: Communicator,
        overdue_schedulers: Callable[[], list[Stateful]],
        hyperparameters: Hyperparameters,
    ) -> None:
        self._objects = objects
        self._position = position
        self._comm = comm
        self._overdue_schedulers = overdue_schedulers
        self._hyperparameters = hyperparameters
        self._preparer = SavePreparer(comm)

    def prepare_save(
        self, guard_state: StoredGuard, background: bool, snapshot: StateSnapshot | None
    ) -> PreparedSave:
        objects = self._objects
        comm = self._comm
        at_batch = self._position.stage == "next batch"
        overdue = set() if at_batch else set(map(id, self._overdue_schedulers()))
        ranks = comm.on_all_ranks(lambda: self._position.dump(with_sources=not comm.is_rank_zero))
        checkpoint = objects.state_dict(self._position.source_states)
        suspects = objects.extra_suspects(checkpoint)
        shards = None
        if TensorIndex(objects.state).is_sharded:
            shards, checkpoint = _split_off_shards(checkpoint)
        checkpoint["lastgood"] = {
            "format": FORMAT,
            "guard": guard_state,
            "ranks": ranks,
            "overdue": [name for name, value in objects.extra.items() if id(value) in overdue],
        }
        if shards is None:
            save = self._preparer.as_file(layout.TORCH_ENTRY, checkpoint, background, snapshot)
        else:
            save = self._preparer.as_shards(layout.TORCH_SHARDED_ENTRY, shards, checkpoint)
        return save._replace(suspects=suspects)

    def load_for_rollback(self, entry: Path) -> StoredGuard:
        saved = self._read(entry)
        self._load_objects(saved, rolling_back=True)
        self._hyperparameters.after_rollback(saved["lastgood"]["guard"].get("settings"))
        return saved["lastgood"]["guard"]

    def load_for_resume(self, entry: Path, controller: Controller, lr: float | None) -> TorchRank:
        """Loads all of it, with the learning rate `lr` if given. Returns this rank's position."""
        comm = self._comm
        saved = self._read(entry)
        controller.load_state_dict(saved["lastgood"]["guard"])
        ranks = saved["lastgood"]["ranks"]
        position = ranks[comm.rank % len(ranks)]
        saved["extra"] |= position["sources"]
        self._load_objects(saved, rolling_back=False)
        self._hyperparameters.after_resume(saved["lastgood"]["guard"].get("settings"), lr)
        if position.get("loop") == "interrupted":
            comm.warn(text.INTERRUPTED_LOOP, controller.step - 1)
        if len(ranks) != comm.world_size:
            comm.warn(text.OTHER_WORLD, len(ranks), comm.world_size)
        self._position.load(position, controller.step, own=comm.rank < len(ranks))
        return position

    def _load_objects(self, saved: TorchCheckpoint, rolling_back: bool) -> None:
        objects = self._objects
        objects.load_state_dict(saved, rolling_back)
        # The checkpoint was written after the update, but before the loop stepped these.
        for scheduler in map(objects.extra.get, saved["lastgood"]["overdue"]):
            if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
                for optimizer in objects.state.optimizers:
                    _compat.mark_stepped(optimizer)
                scheduler.step()

    def _read(self, entry: Path) -> TorchCheckpoint:
        """A checkpoint that fits the live objects. It leaves them as they are."""
        if entry.name not in (layout.TORCH_ENTRY, layout.TORCH_SHARDED_ENTRY):
            raise ValueError(
                f"{entry} was not written by lastgood.torch.Guard. Use another `dirpath`."
            )
        saved: TorchCheckpoint = files.read(
            entry / layout.SHARDED_REST if entry.is_dir() else entry
        )
        check_format(saved["lastgood"].get("format"), FORMAT, entry)
        problem = self._objects.find_mismatch(_replace_marks(saved, _meta_tensor))
        if not entry.is_dir() and TensorIndex(self._objects.state).is_sharded:
            problem = "the model is sharded, and was not when it was saved"
        if problem:
            raise ValueError(
                f"The checkpoint {entry} does not fit what the Guard was given: {problem}. Build "
                "the model as that run did, or use another `dirpath`."
            )
        return self._read_shards(saved, entry) if entry.is_dir() else saved

    def _read_shards(self, saved: TorchCheckpoint, entry: Path) -> TorchCheckpoint:
        live = self._objects.state_dict({})
        targets = {}

        def allocate(mark: ShardedTensorMark) -> Tensor:
            path = tuple(mark["in_shards"])
            like = self._live_counterpart(path, live)
            if not dtensor.is_sharded(like):
                target = torch.empty(mark["shape"], dtype=mark["dtype"])
            elif like.shape == mark["shape"]:
                target = torch.empty_like(like, dtype=mark["dtype"])
            else:
                raise ValueError(f"Cannot tell how to shard {list(path)} of {entry}.")
            targets[tree.dotted(path)] = target
            return target

        saved = _replace_marks(saved, allocate)
        sharded.require_safe(entry)
        sharded.read_into(targets, entry)
        return saved

    def _live_counterpart(self, path: KeyPath, live: Any) -> object:
        """The live tensor whose sharding it takes. An optimizer has no state before it steps."""
        owner = self._objects.extra.get(path[1]) if path[0] == "extra" else None
        if path[0] == "optimizer":
            owner = self._objects.optimizers[0 if path[1] == "state" else path[1]]
        if isinstance(owner, Optimizer):
            return weights_of(owner)[path[path.index("state") + 1]]
        return reduce(getitem, path, live)


def _split_off_shards(checkpoint: TorchCheckpoint) -> tuple[dict[str, Any], TorchCheckpoint]:
    """The model and all other sharded tensors by dotted names, and the rest with marks for them."""
    shards = {}

    def mark(path: KeyPath, tensor: Tensor) -> Tensor | ShardedTensorMark:
        if path[0] != "model" and not dtensor.is_sharded(tensor):
            return tensor
        shards[tree.dotted(path)] = tensor
        return {"in_shards": list(path), "shape": tensor.shape, "dtype": tensor.dtype}

    return shards, tree.map_leaves(checkpoint, tree.is_tensor, mark, plain_objects=False)


def _replace_marks(
    saved: TorchCheckpoint, replace: Callable[[ShardedTensorMark], Tensor]
) -> TorchCheckpoint:
    return tree.map_leaves(
        saved,
        lambda node: isinstance(node, dict) and "in_shards" in node,
        lambda _, mark: replace(mark),
        plain_objects=False,
    )


def _meta_tensor(mark: ShardedTensorMark) -> Tensor:
    return torch.empty(mark["shape"], dtype=mark["dtype"], device="meta")
