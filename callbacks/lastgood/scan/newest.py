"""Picks the newest finite checkpoint in a folder.

In a guard's folder that is the last commit. Elsewhere it goes by the training step, then by another
number in otherwise equal names, and then by modification time. The files in one step's folder count
as one checkpoint. A Trainer's folder with no whole `trainer_state.json` is unfinished.
"""

import re
from collections.abc import Collection, Mapping
from functools import reduce
from typing import NamedTuple

from lastgood.scan.location import Location, absolute, modified
from lastgood.scan.verdict import ScanResult
from lastgood.storage import layout

_STEP = re.compile(r"(?:step|iter|iteration)s?[-_=]?(\d+)", re.IGNORECASE)
_EPOCH = re.compile(r"epoch[-_=]?(\d+)", re.IGNORECASE)
_COUNTED = re.compile(r"(?:(?:checkpoint|ckpt)[-_=]?)?(\d+)(?:\.[a-z.]+)?", re.IGNORECASE)
_STEP_FOLDER = re.compile(
    r"((checkpoint|ckpt|(global_?)?step|iter(ation)?|epoch)[-_=]?)+\d+(\D.*)?|\d+", re.IGNORECASE
)
_WHOLE = re.compile(r"best|last|latest|final", re.IGNORECASE)
_NOT_COUNTERS = re.compile(r"\d+\.\d+|\d+-of-\d+|rank_?\d+|-v\d+")


class _Age(NamedTuple):
    """`order` compares only within a series. `step` and `time` compare across them."""

    series: str
    order: tuple[int, ...]
    time: float
    step: int | None
    path: Location


def step_of(path: Location, stored: int | None) -> int | None:
    """A file knows its own step best. A folder's name is what its manager goes by."""
    path = absolute(path)
    named = _step_in(path.name)
    steps = [named, stored] if path.is_dir() else [stored, named]
    if commit := layout.CHECKPOINT.fullmatch(path.parent.name):
        steps.insert(0, int(commit[2]))
    if _STEP_FOLDER.fullmatch(path.parent.name) and not _stands_alone(path):
        steps.append(_step_in(path.parent.name))
    return next((step for step in steps if step is not None), None)


def newest_finite(
    root: Location, judged: Mapping[Location, ScanResult], unfinished: Collection[Location]
) -> str | None:
    saves: dict[Location, list[Location]] = {}
    for path, verdict in judged.items():
        if path.parent not in unfinished and path.parent.parent not in unfinished:
            saves.setdefault(_save_of(path, verdict, root), []).append(path)
    series: dict[str, list[_Age]] = {}
    for save, parts in saves.items():
        verdicts = [judged[part] for part in parts]
        if all(v.status == "finite" for v in verdicts) and any(v.has_floats for v in verdicts):
            age = _age(save, step_of(save, verdicts[0].step), max(map(modified, parts)))
            age = age if parts[1:] else age._replace(path=parts[0])
            series.setdefault(age.series, []).append(age)
    leaders = [max(ages, key=lambda age: (age.order, age.time)) for ages in series.values()]
    # Those with a step go first, so that only the best of them is compared by its time.
    leaders.sort(key=lambda age: age.step is None)
    return str(reduce(_later, leaders).path) if leaders else None


def _save_of(path: Location, verdict: ScanResult, root: Location) -> Location:
    """The folder that this is a part of, as `checkpoint-500/optimizer.pt` is; or else itself."""
    full = absolute(path)
    if path == root or verdict.format == "lightning" or _stands_alone(full):
        return path
    return path.parent if _STEP_FOLDER.fullmatch(full.parent.name) else path


def _stands_alone(path: Location) -> bool:
    if _step_in(path.name) is not None or _EPOCH.search(path.name):
        return True
    # A folder with a bare number for a name may as well be a seed's, or a job's.
    return path.parent.name.isdecimal() and bool(_numbers(path.name) or _WHOLE.search(path.name))


def _age(path: Location, step: int | None, time: float) -> _Age:
    full = absolute(path)
    for folder in (full, full.parent):
        if commit := layout.CHECKPOINT.fullmatch(folder.name):
            run = layout.RUN.fullmatch(folder.parent.name)
            order = (int(run[1]) if run else 0, int(commit[1]))
            return _Age(f"commits in {folder.parent.parent}", order, time, step, path)
    if step is not None:
        return _Age("steps", (step, *_numbers(full.name)), time, step, path)
    if epoch := _EPOCH.search(full.name):
        return _Age("epochs", (int(epoch[1]),), time, None, path)
    # The numbers in `model_9.pt` and `model_10.pt` compare, but not with that in `resnet50.pt`.
    pattern = re.sub(r"\d+(\.\d+)?", "0", full.name)
    return _Age(f"named {pattern}", _numbers(full.name), time, None, path)


def _later(one: _Age, other: _Age) -> _Age:
    if one.step is None or other.step is None or one.step == other.step:
        return max(one, other, key=lambda age: age.time)
    return one if one.step > other.step else other


def _step_in(name: str) -> int | None:
    match = _STEP.search(name) or _COUNTED.fullmatch(name)
    return int(match[1]) if match else None


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _NOT_COUNTERS.sub("", name))))
