"""Checkpoints as `torch.distributed.checkpoint` folders, which each rank writes its shards to."""

import io
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from lastgood.runtime.distributed import Communicator
from lastgood.torch.checkpoint import files

REST = "meta.pt"  # Lightning's name for all that is not in the shards

_SAFE = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.\w+|filesystem\._StorageInfo|planner\.\w+)"
    r"|torch\.(Size|serialization\._get_layout|(b?float|u?int|complex)\d\w*|bool)"
    r"|pathlib\.(_local\.)?(Posix|Windows)Path"
)


def owner(name: str) -> int:
    match = re.search(r"/__(\d+)_\d+\.distcp$", name)
    return int(match[1]) if match else 0


def write(
    shards: dict[str, Any], rest: dict[str, Any], path: Path, team: Communicator
) -> list[str]:
    """Returns the classes that `weights_only=True` would refuse."""
    import torch.distributed.checkpoint as dcp  # slow, and few runs need it

    # A rank that failed by itself here would leave the others waiting in the save.
    team.each(lambda: path.mkdir(parents=True, exist_ok=True))
    try:
        dcp.save(shards, storage_writer=dcp.FileSystemWriter(path))
    except dcp.CheckpointException as error:
        raise OSError(_causes(error)) from error
    return files.write(rest, path / REST) if team.leads else []


def read_into(targets: dict[str, Any], path: Path) -> None:
    """Each rank reads what it needs, whatever number of ranks wrote the folder."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dcp.load(targets, storage_reader=dcp.FileSystemReader(path), no_dist=True)
    except dcp.CheckpointException as error:
        raise ValueError(f"The checkpoint {path} cannot be loaded: {_causes(error)}") from error


def vet(path: Path) -> None:
    """The library unpickles the index and all but tensors, so those are tried safely first."""
    with open(path / ".metadata", "rb") as file:
        index = _Index(file).load()
    for key, place in index.storage_data.items():
        if not hasattr(index.state_dict_metadata[key.fqn], "chunks"):
            with open(path / place.relative_path, "rb") as file:
                file.seek(place.offset)
                torch.load(io.BytesIO(file.read(place.length)), weights_only=True)


class _Index(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if "." not in name and _SAFE.fullmatch(f"{module}.{name}"):
            found = super().find_class(module, name)
            # A module also has the names that it imports.
            if not module.startswith("torch.distributed") or found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"The checkpoint's index calls {module}.{name}.")


def _causes(error: Any) -> str:
    return "; ".join(f"rank {rank}: {cause!r}" for rank, (cause, _) in error.failures.items())
