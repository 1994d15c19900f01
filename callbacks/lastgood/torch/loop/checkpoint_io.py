"""The plain guard's checkpoint: one file, or for a sharded state a folder."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lastgood.core.errors import check_format
from lastgood.report import resume, text
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave, TrialSave
from lastgood.runtime.run import Run
from lastgood.storage import layout
from lastgood.storage.folder import Folder
from lastgood.storage.schema import (
    FORMAT,
    ShardedTensorMark,
    StoredGuard,
    TorchCheckpoint,
    TorchNotes,
    TorchRank,
)
from lastgood.torch import _compat, dtensor, tree
from lastgood.torch.checkpoint import files, own_parts, plain_classes, sharded, trial
from lastgood.torch.checkpoint.saves import SavePreparer
from lastgood.torch.hyperparameters import Hyperparameters
from lastgood.torch.inventory import StateSnapshot
from lastgood.torch.loop.data_position import DataPosition
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.optimizers import weights_of
from lastgood.torch.state import Stateful, TensorIndex
from lastgood.torch.tree import KeyPath

_MAX_NOTES = 2**20  # bytes that are written at each save of the user's


class LoopCheckpointIO:
    """Saves and loads a hand-written loop's objects, and each rank's position in its data."""

    framework: resume.Framework = "torch"

    def __init__(
        self,
        root: Folder,
        objects: LoopObjects,
        position: DataPosition,
        comm: Communicator,
        overdue_schedulers: Callable[[], list[Stateful]],
    ) -> None:
        self._objects = objects
        self._position = position
        self._comm = comm
        self._overdue_schedulers = overdue_schedulers
        advice = partial(resume.line_with_rate, self.framework, str(root))
        self.hyperparameters = Hyperparameters(lambda: objects.state, comm, advice)
        self.hyperparameters.note_given()
        self._preparer = SavePreparer(comm)

    def prepare_save(
        self, guard_state: StoredGuard, background: bool, snapshot: StateSnapshot | None
    ) -> PreparedSave:
        checkpoint = self._gather(guard_state)
        suspects = self._objects.extra_suspects(checkpoint)
        return self._prepare(checkpoint, background, snapshot)._replace(suspects=suspects)

    def prepare_trial(self, guard_state: StoredGuard, abridged: bool) -> TrialSave:
        objects = self._objects
        checkpoint = self._gather(guard_state)
        if abridged:
            checkpoint = trial.abridged(checkpoint)

        def read_back(entry: Path) -> None:
            with trial.loading(_pickle_in(entry)):
                saved: Any = self._read(entry, checkpoint)
            if self._comm.is_rank_zero:
                trial.require_same(checkpoint, saved)
            else:
                for path, part in objects.parts_by_rank(checkpoint).items():
                    trial.require_same(part, reduce(getitem, path, saved), path)
            objects.try_loading(saved)

        return TrialSave(self._prepare(checkpoint, background=abridged, snapshot=None), read_back)

    def notes_for_own_save(self, guard_state: StoredGuard) -> str | None:
        """What a resume needs besides the modules and optimizers. None if that is not small."""
        objects = self._objects
        light = [n for n, v in objects.extra.items() if not isinstance(v, nn.Module | Optimizer)]
        extra = objects.extra_states(light, self._position.source_states)
        notes = self._notes(guard_state, [self._position.dump(with_sources=False)])
        if sum(tensor.nbytes for _, tensor in tree.named_tensors(extra)) > _MAX_NOTES:
            return None
        # A loop need not load an optimizer that has no state, though its rate has moved.
        groups: list[dict[str, Any]] = [
            {"param_groups": [group | {"params": []} for group in optimizer.param_groups]}
            for optimizer in objects.optimizers
        ]
        saved = {"optimizer": groups, "extra": extra, "lastgood": notes}
        content, unsafe_classes = files.to_bytes(saved)
        is_fit = len(content) <= _MAX_NOTES and not plain_classes.refused(unsafe_classes)
        return b64encode(content).decode() if is_fit else None

    def load_for_rollback(self, entry: Path) -> StoredGuard:
        saved = self._read(entry)
        self._objects.load_state_dict(saved, rolling_back=True)
        self._step_overdue_schedulers(saved)
        self.hyperparameters.after_rollback(saved["lastgood"]["guard"].get("settings"))
        return saved["lastgood"]["guard"]

    def load_for_resume(self, source: Path | str, run: Run, lr: float | None) -> TorchRank:
        """Loads all of it, with the learning rate `lr` if given. Returns this rank's position.

        Args:
            source: A checkpoint, or the notes on a save that the loop has loaded by itself.
        """
        comm = self._comm
        saved = self._read(source) if isinstance(source, Path) else files.read(b64decode(source))
        run.load_state_dict(saved["lastgood"]["guard"])
        ranks = saved["lastgood"]["ranks"]
        position: TorchRank = ranks[comm.rank % len(ranks)]
        saved["extra"] |= position["sources"]
        if isinstance(source, str):
            self._objects.load_loop_state(saved)
        else:
            self._warn_of_later_state(saved)
            self._objects.load_state_dict(saved, rolling_back=False)
        self._step_overdue_schedulers(saved)
        self.hyperparameters.after_resume(saved["lastgood"]["guard"].get("settings"), lr)
        run.state.settings = self.hyperparameters.in_force
        if position.get("loop") == "interrupted":
            comm.warn(text.INTERRUPTED_LOOP, run.state.step - 1)
        if len(ranks) != comm.world_size:
            comm.warn(text.OTHER_WORLD, len(ranks), comm.world_size)
        self._position.load(position, run.state.step, own=comm.rank < len(ranks))
        return position

    def _gather(self, guard_state: StoredGuard) -> TorchCheckpoint:
        """The live state. Only rank 0's has the notes of all ranks."""
        objects = self._objects
        comm = self._comm
        position = comm.on_each_rank(lambda: self._position.dump(not comm.is_rank_zero))
        checkpoint = comm.on_each_rank(lambda: objects.state_dict(self._position.source_states))
        if comm.world_size > 1:
            position["own"] = own_parts.differing(objects.parts_by_rank(checkpoint), comm)
        checkpoint["lastgood"] = self._notes(guard_state, comm.gather(position))
        return checkpoint

    def _notes(self, guard_state: StoredGuard, ranks: list[TorchRank]) -> TorchNotes:
        at_batch = self._position.stage == "next batch"
        overdue = set() if at_batch else set(map(id, self._overdue_schedulers()))
        names = [name for name, value in self._objects.extra.items() if id(value) in overdue]
        return {"format": FORMAT, "guard": guard_state, "ranks": ranks, "overdue": names}

    def _prepare(
        self, checkpoint: TorchCheckpoint, background: bool, snapshot: StateSnapshot | None
    ) -> PreparedSave:
        if TensorIndex(self._objects.state).is_sharded:
            shards, rest = _split_off_shards(checkpoint)
            return self._preparer.as_shards(layout.TORCH_SHARDED_ENTRY, shards, rest)
        return self._preparer.as_file(layout.TORCH_ENTRY, checkpoint, background, snapshot)

    def _step_overdue_schedulers(self, saved: TorchCheckpoint) -> None:
        """The checkpoint was written after the update, but before the loop stepped these."""
        objects = self._objects
        for scheduler in map(objects.extra.get, saved["lastgood"]["overdue"]):
            if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
                for optimizer in objects.state.optimizers:
                    _compat.mark_stepped(optimizer)
                scheduler.step()

    def _warn_of_later_state(self, saved: TorchCheckpoint) -> None:
        live = _updates([optimizer.state for optimizer in self._objects.optimizers])
        stored = _updates(saved["optimizer"])
        if live > stored:
            self._comm.warn(text.REPLACES_LATER_STATE, live, stored)

    def _read(self, entry: Path, live: TorchCheckpoint | None = None) -> TorchCheckpoint:
        """A checkpoint that fits the live objects. It leaves them as they are."""
        if entry.name not in (layout.TORCH_ENTRY, layout.TORCH_SHARDED_ENTRY):
            raise ValueError(
                f"{entry} was not written by lastgood.torch.Guard. Use another `dirpath`."
            )
        saved: TorchCheckpoint = files.read(_pickle_in(entry))
        check_format(saved["lastgood"].get("format"), FORMAT, entry)
        ranks = saved["lastgood"]["ranks"]
        if len(ranks) == self._comm.world_size:
            own_parts.put_into(saved, ranks[self._comm.rank].get("own", []))
        problem = self._objects.find_mismatch(_replace_marks(saved, _meta_tensor), live)
        if not entry.is_dir() and TensorIndex(self._objects.state).is_sharded:
            problem = "the model is sharded, and was not when it was saved"
        if problem:
            raise ValueError(
                f"The checkpoint {entry} does not fit what the Guard was given: {problem}. Build "
                "the model as that run did, or use another `dirpath`."
            )
        if entry.is_file():
            return saved
        return self._read_shards(saved, entry, live or self._objects.state_dict({}))

    def _read_shards(
        self, saved: TorchCheckpoint, entry: Path, live: TorchCheckpoint
    ) -> TorchCheckpoint:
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


def _pickle_in(entry: Path) -> Path:
    return entry / layout.SHARDED_REST if entry.is_dir() else entry


def _updates(states: object) -> int:
    """The count of updates that optimizers' states show, or 0 if they keep none."""
    found = tree.leaves(states, lambda node: isinstance(node, dict) and "step" in node)
    first = next((state["step"] for _, state in found), None)
    return int(first) if isinstance(first, int | float | Tensor) else 0


def _split_off_shards(checkpoint: TorchCheckpoint) -> tuple[dict[str, Any], TorchCheckpoint]:
    """The model and all other sharded tensors by dotted names, and the rest with marks for them."""
    shards = {}

    def mark(path: KeyPath, tensor: Tensor) -> Tensor | ShardedTensorMark:
        if tensor.is_meta or (path[0] != "model" and not dtensor.is_sharded(tensor)):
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
