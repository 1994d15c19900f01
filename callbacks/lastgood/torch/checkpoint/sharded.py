"""Checkpoints as `torch.distributed.checkpoint` folders, which each rank writes its shards to."""

import inspect
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lastgood.core.errors import cause_of_failure
from lastgood.runtime.distributed import Communicator
from lastgood.storage import layout
from lastgood.torch import _compat, dtensor, tree
from lastgood.torch.checkpoint import files, trial

if TYPE_CHECKING:
    from torch.distributed.checkpoint import CheckpointException


def write(shards: dict[str, Any], rest: object, path: Path, comm: Communicator) -> list[str]:
    """Writes the folder. Returns the classes in `rest` that a resume would refuse."""
    import torch.distributed.checkpoint as dcp  # slow, and few runs need it

    # A rank that failed by itself here would leave the others waiting in the save.
    comm.on_all_ranks(lambda: path.mkdir(parents=True, exist_ok=True))
    try:
        # Of a tensor that every rank has whole, the library would otherwise take any rank's.
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save(shards, storage_writer=dcp.FileSystemWriter(path), planner=planner)
    except dcp.CheckpointException as error:
        raise OSError(_causes(error)) from error
    return files.write(rest, path / layout.SHARDED_REST) if comm.is_rank_zero else []


def read_into(targets: dict[str, Any], path: Path) -> None:
    """Each rank reads what it needs, whatever number of ranks wrote the folder."""
    import torch.distributed.checkpoint as dcp

    # In torch 2.6, only the deprecated function can load with no collective.
    takes_no_dist = "no_dist" in inspect.signature(dcp.load).parameters
    load = dcp.load if takes_no_dist else dcp.load_state_dict
    try:
        with warnings.catch_warnings(action="ignore"):
            load(targets, storage_reader=dcp.FileSystemReader(path), no_dist=True)
    except dcp.CheckpointException as error:
        raise ValueError(f"The checkpoint {path} cannot be loaded: {_causes(error)}") from error


def require_same(shards: dict[str, Any], path: Path) -> None:
    """Reads the `DTensor`s of a trial back, and compares this rank's parts of them."""
    found = tree.leaves(shards, dtensor.is_sharded, plain_objects=False)
    written = {tree.dotted(keys): tensor for keys, tensor in found}
    read = {name: torch.zeros_like(tensor) for name, tensor in written.items()}
    read_into(read, path)
    trial.require_same(written, read)


def require_safe(path: Path) -> None:
    """Raises if loading would run pickled code: the library unpickles all but the tensors."""
    for item in _compat.dcp_pickled_items(path):
        torch.load(item, weights_only=True)


def _causes(error: "CheckpointException") -> str:
    failures = error.failures.items()
    return "; ".join(f"rank {rank}: {cause_of_failure(cause)}" for rank, (cause, _) in failures)
