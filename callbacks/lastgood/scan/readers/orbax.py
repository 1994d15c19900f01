"""Orbax folders, read through TensorStore, which needs neither JAX nor the devices that saved."""

import itertools
import json
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lastgood.scan.location import Location
from lastgood.scan.readers import arrays, files, flax_msgpack, inert
from lastgood.scan.readers.contents import Block, Contents, Keys, StoredTensor, Unreadable
from lastgood.scan.readers.handles import OpenFiles
from lastgood.storage import layout
from lastgood.storage.folder import download

UNFINISHED = ".orbax-checkpoint-tmp"

_WHOLE = "_CHECKPOINT_METADATA"
_TREE = "_METADATA"
_OCDBT = "manifest.ocdbt"
_ITEM_MARKS = {_TREE, _OCDBT, "_sharding", "ocdbt.process_0"}
_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_AGGREGATE = "checkpoint"  # where older releases kept small arrays, as msgpack
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")


def recognises(folder: Location, names: Collection[str]) -> bool:
    if _WHOLE in names or not _ITEM_MARKS.isdisjoint(names):
        return True
    return _AGGREGATE in names and any((folder / name / ".zarray").exists() for name in names)


def read(location: Location, opened: OpenFiles) -> Contents:
    if UNFINISHED in location.name:
        raise Unreadable("Orbax has not finished this save")
    folder = _local(location, opened)
    contents = Contents("orbax")
    for prefix, item in _items(folder):
        contents.include(_read_item(item, prefix, opened))
    notes = location.parent / layout.FLAX_NOTES
    if notes.is_file() and location.name == layout.FLAX_ENTRY:
        contents.guard = inert.lookup(_json(notes), "guard")
    for tensor in contents.tensors:
        if tensor.keys in (("step",), ("step", "value")) and "int" in tensor.dtype:
            contents.step = next((int(block.values.flat[0]) for block in tensor.blocks()), None)
    return contents


def _local(location: Location, opened: OpenFiles) -> Path:
    """TensorStore cannot read through fsspec."""
    if isinstance(location, Path):
        return location.resolve()
    copy = opened.enter_context(tempfile.TemporaryDirectory())
    download(location.filesystem, location.key, copy)
    return Path(copy)


def _items(folder: Path) -> list[tuple[Keys, Path]]:
    """The folders that hold arrays: this one, or those of a composite's items."""
    whole = _json(folder / _WHOLE) if (folder / _WHOLE).exists() else {}
    handlers = whole.get("item_handlers")
    if not whole or isinstance(handlers, str) or _is_item(folder):
        return [((), folder)] if _is_item(folder) or _has_arrays(handlers or "PyTree") else []
    expected = {name for name, handler in (handlers or {}).items() if _has_arrays(handler)}
    if missing := [name for name in sorted(expected) if not (folder / name).is_dir()]:
        raise Unreadable(f"the item {missing[0]} is missing")
    inside = sorted(path for path in folder.iterdir() if path.is_dir())
    items = [path for path in inside if path.name in expected or _is_item(path)]
    return [(() if path.name == "default" else (path.name,), path) for path in items]


def _is_item(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _ITEM_MARKS)


def _has_arrays(handler: object) -> bool:
    return bool(re.search(r"(PyTree|Standard)\w*$", str(handler)))


def _read_item(folder: Path, prefix: Keys, opened: OpenFiles) -> Contents:
    try:
        import tensorstore
    except ImportError as error:
        raise Unreadable("reading Orbax needs tensorstore. Install lastgood[flax]") from error

    described = _json(folder / _TREE) if (folder / _TREE).exists() else {}
    leaves = {}
    for entry in described.get("tree_metadata", {}).values():
        keys = tuple(str(key["key"]) for key in entry["key_metadata"])
        leaves[".".join(keys)] = keys, entry["value_metadata"]
    spec: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
    if described.get("use_ocdbt") or (folder / _OCDBT).exists():
        if not (folder / _OCDBT).exists():
            raise Unreadable(f"its {_OCDBT} is missing")
        spec = {"driver": "ocdbt", "base": spec}
    with _explaining("its index"):
        store = tensorstore.KvStore.open(spec).result()
        paths = (key.decode().rpartition("/") for key in sorted(store.list().result()))
    drivers = {name: _DRIVERS[last] for name, _, last in paths if last in _DRIVERS}
    for name, (_, value) in leaves.items():
        stored = value.get("value_type") in _ARRAYS and not value.get("skip_deserialize")
        if stored and name not in drivers:
            raise Unreadable(f"the array {name} is missing")

    contents = Contents("orbax")
    # Older releases leave out a chunk of zeros, so only here is a missing one an error.
    strict = bool(described.get("store_array_data_equal_to_fill_value"))
    for name, driver in drivers.items():
        keys, value = leaves.get(name, (tuple(name.split(".")), {}))
        options = {"driver": driver, "fill_missing_data_reads": not strict}
        with _explaining(name):
            array = tensorstore.open(options, kvstore=store / f"{name}/", read=True).result()
        blocks = partial(_blocks, name, array)
        plain = value.get("value_type") == "scalar"
        dtype = str(array.dtype.name)
        contents.tensors.append(StoredTensor((*prefix, *keys), array.shape, dtype, blocks, plain))
    if (folder / _AGGREGATE).is_file():
        with files.blaming(_AGGREGATE):
            contents.include(flax_msgpack.read(opened.open(folder / _AGGREGATE), prefix))
    if not (described or contents.tensors):
        raise Unreadable(f"it has neither {_TREE} nor any array")
    return contents


def _blocks(name: str, array: Any) -> Iterator[Block]:
    """A chunk is compressed as a whole, so reading less of it would save nothing."""
    chunk = array.chunk_layout.read_chunk.shape or ()
    corners = (range(0, n, step) for n, step in zip(array.shape, chunk, strict=True))
    for start in itertools.product(*corners):
        box = tuple(min(c, n - i) for c, n, i in zip(chunk, array.shape, start, strict=True))
        with _explaining(name):
            values = array[arrays.region(start, box)].read().result()
        yield from arrays.split(Block(start, values))
        del values


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    """TensorStore's messages run to pages: a chain of causes, and then its own source lines."""
    try:
        yield
    except ValueError as error:
        cause = re.split(r" \[[\w ]+='", str(error))[0].rpartition(": ")[2]
        raise Unreadable(f"{what} is missing data or damaged: {cause}") from error


def _json(path: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise Unreadable(f"its {path.name} is truncated or damaged") from error
