"""The plain guard's checkpoint: one file, or for a sharded state a folder."""

from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import torch

from lastgood.core.errors import check_format
from lastgood.torch import dtensor
from lastgood.torch.checkpoint import files, sharded
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.state import TensorIndex, weights_of

FORMAT = 1
FILE, FOLDER = "state.pt", "shards"

_MARK = "in_shards"


def split(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model and all other sharded tensors by dotted names, and the rest with marks for them."""
    parts = {}

    def walk(value: Any, path: tuple[Any, ...]) -> Any:
        if dtensor.is_sharded(value) or (
            path[:1] == ("model",) and isinstance(value, torch.Tensor)
        ):
            parts[".".join(map(str, path))] = value
            return {_MARK: list(path), "shape": value.shape, "dtype": value.dtype}
        if isinstance(value, dict):
            return {key: walk(item, (*path, key)) for key, item in value.items()}
        if type(value) is list:
            return [walk(item, (*path, index)) for index, item in enumerate(value)]
        return value

    return parts, {k: v if k == "lastgood" else walk(v, (k,)) for k, v in checkpoint.items()}


def read(entry: Path, belongings: LoopObjects) -> dict[str, Any]:
    """A checkpoint that fits `belongings`, which it leaves as they are."""
    if entry.name not in (FILE, FOLDER):
        raise ValueError(f"{entry} was not written by lastgood.torch.Guard. Use another `dirpath`.")
    saved: dict[str, Any] = files.read(entry / sharded.REST if entry.is_dir() else entry)
    check_format(saved["lastgood"].get("format"), FORMAT, entry)
    marks = list(_marks(saved))
    for mark in marks:
        _put(saved, mark[_MARK], torch.empty(mark["shape"], dtype=mark["dtype"], device="meta"))
    problem = belongings.misfit(saved)
    if not marks and TensorIndex(belongings.parts).sharded:
        problem = "the model is sharded, and was not when it was saved"
    if problem:
        raise ValueError(
            f"The checkpoint {entry} does not fit what the Guard was given: {problem}. Build "
            "the model as that run did, or use another `dirpath`."
        )
    if marks:
        live, targets = belongings.state_dict({}), {}
        for mark in marks:
            like = _counterpart(mark[_MARK], live, belongings)
            if dtensor.is_sharded(like) and like.shape != mark["shape"]:
                raise ValueError(f"Cannot tell how to shard {mark[_MARK]} of {entry}.")
            if dtensor.is_sharded(like):
                target = torch.empty_like(like, dtype=mark["dtype"])
            else:
                target = torch.empty(mark["shape"], dtype=mark["dtype"])
            targets[".".join(map(str, mark[_MARK]))] = target
            _put(saved, mark[_MARK], target)
        sharded.vet(entry)
        sharded.read_into(targets, entry)
    return saved


def _marks(value: Any) -> Any:
    if isinstance(value, dict) and _MARK in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _marks(item)


def _put(saved: dict[str, Any], path: list[Any], value: Any) -> None:
    reduce(getitem, path[:-1], saved)[path[-1]] = value


def _counterpart(path: list[Any], live: dict[str, Any], belongings: LoopObjects) -> Any:
    """The live tensor whose sharding it takes. An optimizer has no state before its first step."""
    optimizer = belongings.extra.get(path[1]) if path[0] == "extra" else None
    if path[0] == "optimizer":
        optimizer = belongings.optimizers[0 if path[1] == "state" else path[1]]
    if isinstance(optimizer, torch.optim.Optimizer):
        return weights_of(optimizer)[path[path.index("state") + 1]]
    return reduce(getitem, path, live)
