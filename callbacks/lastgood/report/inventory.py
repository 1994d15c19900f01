"""A run's checkpoints and whether they verify, read while the run may be rotating them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from lastgood.core.errors import DamagedCheckpoint
from lastgood.report.resume import Framework, framework_of
from lastgood.storage import runs
from lastgood.storage.checkpoint import Checkpoint
from lastgood.storage.folder import Folder
from lastgood.storage.passed import PassedCheckpoint

# "newest" stops at the first that is sound, as `lastgood.latest` does.
Depth = Literal["all", "newest", "none"]
Progress = Callable[[float], None]

_ROUNDS = 5


@dataclass(frozen=True)
class CheckpointInfo:
    """`path` is what the framework opens, or the folder if the manifest cannot be read."""

    path: str
    name: str
    step: int
    status: Literal["verified", "damaged", "unchecked"]
    reason: str | None = None
    time: float | None = None
    bytes: int | None = None
    framework: Framework | None = None
    cause: str | None = None


def take(run: Folder, depth: Depth, show: Progress = lambda fraction: None) -> list[CheckpointInfo]:
    """Newest first."""
    for _ in range(_ROUNDS):
        listed = _listed(run)
        found = _check(run, listed, depth, show)
        if len(found) == len(listed) or any(saved.status != "damaged" for saved in found):
            return found
    # The run replaces its checkpoints faster than they can be read.
    return _check(run, _listed(run), "none", show)


def _listed(run: Folder) -> list[Checkpoint]:
    """A trainer's own checkpoint is listed only if a resume would take it."""
    found = runs.checkpoints_of(run)
    return found[:1] + [stored for stored in found[1:] if not isinstance(stored, PassedCheckpoint)]


def _check(
    run: Folder, listed: list[Checkpoint], depth: Depth, show: Progress
) -> list[CheckpointInfo]:
    found = [_described(stored) for stored in listed]
    total = sum(saved.bytes or 0 for saved in found[: None if depth == "all" else 1])
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        show(min(1.0, done / max(total, 1)))

    for index, stored in enumerate(listed if depth != "none" else ()):
        if found[index].status == "damaged":
            continue
        try:
            stored.verify(advance=advance)
        except DamagedCheckpoint as problem:
            found[index] = replace(found[index], status="damaged", cause=str(problem))
            continue
        found[index] = replace(found[index], status="verified")
        if depth == "newest":
            break
    if all(saved.status != "damaged" for saved in found):
        return found
    # Twice, because a folder that vanishes in the middle of a listing passes for an empty one.
    remaining = set(_listed(run)) & set(_listed(run))
    return [saved for saved, stored in zip(found, listed, strict=True) if stored in remaining]


def _described(stored: Checkpoint) -> CheckpointInfo:
    folder = stored.folder
    try:
        manifest = stored.manifest()
    except DamagedCheckpoint as problem:
        return CheckpointInfo(str(folder), folder.name, stored.step, "damaged", cause=str(problem))
    return CheckpointInfo(
        str(folder / manifest["entry"]),
        manifest["entry"] if isinstance(stored, PassedCheckpoint) else folder.name,
        stored.step,
        "unchecked",
        manifest["reason"],
        manifest["time"],
        sum(file["bytes"] for file in manifest["files"].values()),
        framework_of(manifest["entry"]),
    )
