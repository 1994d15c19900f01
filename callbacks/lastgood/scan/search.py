"""Finds the checkpoints at a path."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, NoReturn

from lastgood.scan import trainer_folders
from lastgood.scan.location import Location, absolute
from lastgood.scan.readers import distributed, files, orbax, sharded
from lastgood.scan.readers.contents import Contents, Unreadable
from lastgood.storage import layout

_LOOKS_LIKE_ONE = re.compile(
    r".*\.(ckpt|pt|pth|pth\.tar|safetensors|msgpack)|pytorch_model.*\.bin|checkpoint_\d+",
    re.IGNORECASE,
)
_LOOKS_LIKE_AN_INDEX = re.compile(r".*\.(safetensors|bin|msgpack)\.index\.json")
_PASSED_OVER = re.compile(rf"\..*|{layout.FAILED_BATCH.pattern}", re.DOTALL)


class Candidate(NamedTuple):
    """A path that may be a checkpoint, and the function that opens it."""

    path: Location
    read: Callable[[ExitStack], Contents]


@dataclass
class SearchResult:
    """`searched` tells a folder of checkpoints from a folder that is one."""

    searched: bool = False
    candidates: list[Candidate] = field(default_factory=list)
    unfinished: list[Location] = field(default_factory=list)


def search(path: Location) -> SearchResult:
    if not path.is_dir():
        if path.name.endswith(sharded.INDEX_SUFFIX) and path.is_file():
            return SearchResult(candidates=[_candidate(path, sharded.read_index)])
        if (path.name.endswith(".distcp") or distributed.is_metadata(path.name)) and path.exists():
            return SearchResult(candidates=[_candidate(path.parent, distributed.read)])
        return SearchResult(candidates=[_candidate(path, files.read)])
    if orbax.UNFINISHED in path.name:
        return SearchResult(candidates=[_candidate(path, orbax.read)])
    found = SearchResult()
    found.candidates = list(_walk(path, set(), found.unfinished))
    found.unfinished += trainer_folders.half_written(c.path for c in found.candidates)
    found.searched = [candidate.path for candidate in found.candidates] != [path]
    return found


def _walk(folder: Location, seen: set[Location], unfinished: list[Location]) -> Iterator[Candidate]:
    try:
        if (real := folder.resolve()) in seen:
            return
        seen.add(real)
        names = sorted((path.name for path in folder.iterdir()), key=_naturally)
        inner = dict.fromkeys(name for name in names if (folder / name).is_dir())
        is_orbax = orbax.recognises(folder, names)
    except OSError as error:
        yield _failing(folder, error)
        return
    if "retired.json" in names:
        return
    if is_orbax:
        yield _candidate(folder, orbax.read)
        return
    found = list(_among_files(folder, [name for name in names if name not in inner]))
    # Links come last, so that a folder goes by its own name rather than by `latest`.
    for name in sorted(inner, key=lambda name: (folder / name).resolve() != real / name):
        if orbax.UNFINISHED in name:
            unfinished.append(folder / name)
        elif not _PASSED_OVER.fullmatch(name):
            found += _walk(folder / name, seen, unfinished)
    if (
        not found
        and layout.MANIFEST in names
        and layout.CHECKPOINT.fullmatch(absolute(folder).name)
    ):
        found.append(_failing(folder, Unreadable("the state that its manifest lists is missing")))
    yield from found


def _among_files(folder: Location, names: list[str]) -> Iterator[Candidate]:
    present = set(names)
    taken = set()
    if distributed.recognises(names) or _has_only_metadata(folder, present):
        taken |= {name for name in names if distributed.owns(name)}
        yield _candidate(folder, distributed.read)
    names = [name for name in names if not _PASSED_OVER.fullmatch(name)]
    for name in (name for name in names if name.endswith(sharded.INDEX_SUFFIX)):
        try:
            taken |= set(sharded.listed(folder / name))
        except (Unreadable, OSError):
            if not _LOOKS_LIKE_AN_INDEX.fullmatch(name):
                continue
        yield _candidate(folder / name, sharded.read_index)
    for name in (name for name in names if name not in taken):
        path = folder / name
        if series := sharded.series(name, present):
            taken |= set(series)
            yield Candidate(path, partial(sharded.read, folder, {shard: [] for shard in series}))
        elif _LOOKS_LIKE_ONE.fullmatch(name) or (path.is_file() and files.recognises(path)):
            yield _candidate(path, files.read)


def _has_only_metadata(folder: Location, names: set[str]) -> bool:
    """Other programs write a `.metadata` too."""
    if ".metadata" not in names or not (folder / ".metadata").is_file():
        return False
    try:
        with (folder / ".metadata").open("rb") as file:
            return b"torch.distributed" in file.read(100)
    except OSError:
        return False


def _candidate(path: Location, read: Callable[[Location, ExitStack], Contents]) -> Candidate:
    return Candidate(path, partial(read, path))


def _failing(path: Location, error: Exception) -> Candidate:
    def read(stack: ExitStack) -> NoReturn:
        raise error

    return Candidate(path, read)


def _naturally(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]
