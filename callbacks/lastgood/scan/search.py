"""Finds the checkpoints at a path."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from lastgood.scan.location import Location, absolute
from lastgood.scan.readers import distributed, files, orbax, sharded
from lastgood.scan.readers.contents import Contents, Unreadable
from lastgood.scan.readers.handles import OpenFiles
from lastgood.storage import layout

Reader = Callable[[Location, OpenFiles], Contents]

_LOOKS_LIKE_ONE = re.compile(
    r".*\.(ckpt|pt|pth|pth\.tar|safetensors|msgpack)|pytorch_model.*\.bin|checkpoint_\d+",
    re.IGNORECASE,
)
_LOOKS_LIKE_AN_INDEX = re.compile(r".*\.(safetensors|bin|msgpack)\.index\.json")
_PASSED_OVER = re.compile(rf"\..*|{layout.FAILED_BATCH.pattern}", re.DOTALL)

# The folders of Hugging Face's Trainer, and their files.
_STAGED = re.compile(r"tmp-checkpoint-\w+")  # in the releases that rename it when it is whole
_WRITTEN_EARLY = "training_args.bin"
_WRITTEN_LAST = "trainer_state.json"


class SearchResult(NamedTuple):
    """What lies at a path.

    Attributes:
        readers: Each path that may be a checkpoint, and the function that opens it.
        searched: It is a folder of checkpoints, and not a folder that is one.
    """

    readers: dict[Location, Reader]
    unfinished: Sequence[Location] = ()
    searched: bool = False


def search(path: Location) -> SearchResult:
    if not path.is_dir():
        if path.name.endswith(sharded.INDEX_SUFFIX) and path.is_file():
            return SearchResult({path: sharded.read_index})
        if distributed.is_part(path.name) and path.exists():
            return SearchResult({path.parent: distributed.read})
        return SearchResult({path: files.read})
    if orbax.UNFINISHED in path.name:
        return SearchResult({path: orbax.read})
    unfinished: list[Location] = []
    found = _walk(path, set(), unfinished)
    return SearchResult(found, unfinished + _half_written(found), list(found) != [path])


def _walk(
    folder: Location, seen: set[Location], unfinished: list[Location]
) -> dict[Location, Reader]:
    try:
        if (real := folder.resolve()) in seen:
            return {}
        seen.add(real)
        names = sorted((path.name for path in folder.iterdir()), key=_naturally)
        inner = dict.fromkeys(name for name in names if (folder / name).is_dir())
        is_orbax = orbax.recognises(folder, names)
    except OSError as error:
        return {folder: partial(_fail, error)}
    if layout.RETIRED in names:
        return {}
    if is_orbax:
        return {folder: orbax.read}
    found = dict(_among_files(folder, [name for name in names if name not in inner]))
    # Links come last, so that a folder goes by its own name rather than by `latest`.
    for name in sorted(inner, key=lambda name: (folder / name).resolve() != real / name):
        if orbax.UNFINISHED in name:
            unfinished.append(folder / name)
        elif not _PASSED_OVER.fullmatch(name):
            found |= _walk(folder / name, seen, unfinished)
    is_commit = layout.MANIFEST in names and layout.CHECKPOINT.fullmatch(absolute(folder).name)
    if is_commit and not found:
        return {folder: partial(_fail, Unreadable("the state that its manifest lists is missing"))}
    return found


def _among_files(folder: Location, names: list[str]) -> Iterator[tuple[Location, Reader]]:
    present = set(names)
    taken = set()
    if distributed.recognises(folder, present):
        taken |= {layout.SHARDED_REST, *filter(distributed.is_part, names)}
        yield folder, distributed.read
    names = [name for name in names if not _PASSED_OVER.fullmatch(name)]
    for name in (name for name in names if name.endswith(sharded.INDEX_SUFFIX)):
        try:
            taken |= set(sharded.listed(folder / name))
        except (Unreadable, OSError):
            if not _LOOKS_LIKE_AN_INDEX.fullmatch(name):
                continue
        yield folder / name, sharded.read_index
    for name in (name for name in names if name not in taken):
        path = folder / name
        if series := sharded.series(name, present):
            taken |= set(series)
            yield path, partial(sharded.read, {shard: [] for shard in series})
        elif _LOOKS_LIKE_ONE.fullmatch(name) or (path.is_file() and files.recognises(path)):
            yield path, files.read


def _fail(error: Exception, path: Location, opened: OpenFiles) -> NoReturn:
    raise error


def _naturally(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _half_written(checkpoints: Iterable[Location]) -> list[Location]:
    """The saves of Hugging Face's Trainer that hold any of `checkpoints`, and were cut short.

    The Trainer writes a folder in place. One with only a model in it may be a whole one from
    `save_pretrained`. It is taken for the Trainer's if one beside it is.
    """
    folders = dict.fromkeys(filter(None, map(_step_folder, checkpoints)))
    output_dirs = {
        absolute(folder).parent
        for folder in folders
        if (folder / _WRITTEN_LAST).exists() or (folder / _WRITTEN_EARLY).exists()
    }
    return [
        folder
        for folder in folders
        if _STAGED.fullmatch(absolute(folder).name)
        or (absolute(folder).parent in output_dirs and not _has_whole_state(folder))
    ]


def _step_folder(path: Location) -> Location | None:
    # Sharded weights and optimizers lie a level further down.
    for folder in (path.parent, path.parent.parent):
        name = absolute(folder).name
        if layout.TRAINER_ENTRY.fullmatch(name) or _STAGED.fullmatch(name):
            return folder
    return None


def _has_whole_state(folder: Location) -> bool:
    try:
        return isinstance(json.loads((folder / _WRITTEN_LAST).read_bytes()), dict)
    except (OSError, RecursionError, ValueError):
        return False
