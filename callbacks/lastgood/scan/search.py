"""Finds the checkpoints at a path."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, NoReturn

from lastgood.scan.location import Location, absolute
from lastgood.scan.readers import distributed, files, orbax, sharded
from lastgood.scan.readers.contents import Contents, Unreadable
from lastgood.scan.readers.handles import OpenFiles
from lastgood.storage import layout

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


class Candidate(NamedTuple):
    """A path that may be a checkpoint, and the function that opens it."""

    path: Location
    read: Callable[[Location, OpenFiles], Contents]


@dataclass
class SearchResult:
    """`searched` tells a folder of checkpoints from a folder that is one."""

    searched: bool = False
    candidates: list[Candidate] = field(default_factory=list)
    unfinished: list[Location] = field(default_factory=list)


def search(path: Location) -> SearchResult:
    if not path.is_dir():
        if path.name.endswith(sharded.INDEX_SUFFIX) and path.is_file():
            return SearchResult(candidates=[Candidate(path, sharded.read_index)])
        if (path.name.endswith(".distcp") or distributed.is_metadata(path.name)) and path.exists():
            return SearchResult(candidates=[Candidate(path.parent, distributed.read)])
        return SearchResult(candidates=[Candidate(path, files.read)])
    if orbax.UNFINISHED in path.name:
        return SearchResult(candidates=[Candidate(path, orbax.read)])
    found = SearchResult()
    found.candidates = list(_walk(path, set(), found.unfinished))
    found.unfinished += _half_written(c.path for c in found.candidates)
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
    if layout.RETIRED in names:
        return
    if is_orbax:
        yield Candidate(folder, orbax.read)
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
        yield Candidate(folder, distributed.read)
    names = [name for name in names if not _PASSED_OVER.fullmatch(name)]
    for name in (name for name in names if name.endswith(sharded.INDEX_SUFFIX)):
        try:
            taken |= set(sharded.listed(folder / name))
        except (Unreadable, OSError):
            if not _LOOKS_LIKE_AN_INDEX.fullmatch(name):
                continue
        yield Candidate(folder / name, sharded.read_index)
    for name in (name for name in names if name not in taken):
        path = folder / name
        if series := sharded.series(name, present):
            taken |= set(series)
            yield Candidate(path, partial(sharded.read, {shard: [] for shard in series}))
        elif _LOOKS_LIKE_ONE.fullmatch(name) or (path.is_file() and files.recognises(path)):
            yield Candidate(path, files.read)


def _has_only_metadata(folder: Location, names: set[str]) -> bool:
    """Other programs write a `.metadata` too."""
    if ".metadata" not in names or not (folder / ".metadata").is_file():
        return False
    try:
        with (folder / ".metadata").open("rb") as file:
            return b"torch.distributed" in file.read(100)
    except OSError:
        return False


def _failing(path: Location, error: Exception) -> Candidate:
    def read(path: Location, opened: OpenFiles) -> NoReturn:
        raise error

    return Candidate(path, read)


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
