"""What a run's folder says: how the run stands, whether to trust it, and where to resume."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from lastgood.core.incident import Incident
from lastgood.report import groups, resume
from lastgood.report.groups import Group
from lastgood.report.inventory import CheckpointInfo
from lastgood.report.text import counted
from lastgood.storage import ending, history, journal, layout, lock, runs
from lastgood.storage.folder import Folder, LocalFolder
from lastgood.storage.lines import Damage
from lastgood.storage.under_way import UnderWay

State = Literal["halted", "ended", "stopped", "open"]

# By the reason for the last checkpoint.
_ENDINGS: dict[str | None, State] = {"end": "ended", "stop": "stopped", "interrupt": "stopped"}
_SHOWN = 200  # samples


@dataclass(frozen=True)
class Summary:
    """One run.

    Attributes:
        checkpoints: Newest first.
        attempts: How many there have been, as far as the files show.
        ending: Why the run ended, if its newest checkpoint was saved for another reason.
        root: The `dirpath` whose newest run this is, if there is one.
        others: The other runs beside it, oldest first.
        alive: A process is at work on it. None if that has not been, or cannot be, told.
        heard_at: When it last wrote anything, in seconds since the epoch.
    """

    run: Folder
    checkpoints: list[CheckpointInfo]
    incidents: list[Incident]
    attempts: int
    damage: list[Damage]
    ending: str | None
    root: Folder | None = None
    others: Sequence[Folder] = ()
    alive: bool | None = None
    heard_at: float | None = None

    @cached_property
    def groups(self) -> list[Group]:
        return groups.by_origin(self.incidents)

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(incident.action for incident in self.incidents)

    @cached_property
    def samples(self) -> dict[int, list[int]]:
        """The steps that each blamed sample of the data set has spoilt, the commonest first."""
        steps: dict[int, list[int]] = {}
        for incident in self.incidents:
            for index in set((incident.origin and incident.origin.samples) or ()):
                steps.setdefault(index, []).append(incident.step)
        return dict(sorted(steps.items(), key=lambda item: (-len(item[1]), item[0])))

    @property
    def sample_lists(self) -> dict[str, str]:
        """Their indices as Python lists, under a label for how often they have failed."""
        lists = {
            "keep failing": [index for index, steps in self.samples.items() if len(steps) > 1],
            "failed once": [index for index, steps in self.samples.items() if len(steps) == 1],
        }
        return {label: _listed(indices) for label, indices in lists.items() if indices}

    @property
    def halt(self) -> Incident | None:
        """The halt that the run has not gone on from."""
        last = next((i for i in reversed(self.incidents) if i.action != "refuse_save"), None)
        return last if last and last.action == "halt" and self.attempts <= last.step + 1 else None

    @property
    def state(self) -> State:
        if self.halt:
            return "halted"
        if self.ending:
            return _ENDINGS.get(self.ending, "open")
        if self.checkpoints and self.checkpoints[0].step >= self.attempts:
            return _ENDINGS.get(self.checkpoints[0].reason, "open")
        return "open"

    @property
    def headline(self) -> str:
        if halt := self.halt:
            return f"Halted at step {halt.step}: {halt.reason}."
        steps = counted(self.attempts, "step")
        if self.state == "open" and self.alive is not None:
            return (
                f"Alive, after {steps}."
                if self.alive
                else f"Dead after {steps}, with no end recorded."
            )
        return {
            "ended": f"Ended after {steps}.",
            "stopped": f"Stopped early, and saved, after {steps}.",
            "open": f"No end is recorded after {steps}: it is still running, or was killed.",
        }[self.state]

    @property
    def needs_attention(self) -> bool:
        """Whether it has halted, or has died."""
        return self.state == "halted" or (self.state == "open" and self.alive is False)

    @property
    def saved_at(self) -> float | None:
        return self.resume_point.time if self.resume_point else None

    @property
    def assessment(self) -> str:
        """What the incidents mean for the weights."""
        if not self.incidents:
            return "None that can be read." if self.damage else "None."
        actions = set(self.counts)
        sentences = [f"{groups.tally(self.incidents)}."]
        if "refuse_save" in actions:
            sentences.append("The live state was corrupt when a save was refused.")
        elif actions == {"skip"}:
            sentences.append("Each bad step was thrown away, and changed nothing.")
        if "warn" in actions:
            sentences.append("Trouble that got only a warning is still in the weights.")
        if rollbacks := [incident for incident in self.incidents if incident.action == "rollback"]:
            last = rollbacks[-1]
            scale = f", with updates multiplied by {last.lr_scale:g}" * (last.lr_scale != 1)
            sentences.append(
                f"The last rollback went from step {last.step} to step {last.restored_step}{scale}."
            )
        return " ".join(sentences)

    @property
    def resume_point(self) -> CheckpointInfo | None:
        return next((saved for saved in self.checkpoints if saved.status != "damaged"), None)

    @property
    def resume_line(self) -> str | None:
        point = self.resume_point
        if point is None or point.framework is None:
            return None
        if self.root is None:
            return resume.line_for_other(point.framework, point.path)
        return resume.line(point.framework, str(self.root))

    @property
    def no_resume(self) -> str:
        """Why there is no resume point."""
        return "every checkpoint is damaged" if self.checkpoints else "the run has no checkpoint"

    @property
    def problems(self) -> list[str]:
        return [saved.cause for saved in self.checkpoints if saved.cause] + [*map(str, self.damage)]

    @property
    def damaged(self) -> bool:
        lost_lines = any(not line.torn for line in self.damage)
        return lost_lines or any(saved.status == "damaged" for saved in self.checkpoints)


def read(run: Folder, checkpoints: list[CheckpointInfo]) -> Summary:
    damage: list[Damage] = []
    incidents = journal.read(run, damage.append)
    reached = [history.reached(run)]
    reached += [saved.step for saved in checkpoints[:1]]
    reached += [incident.step + 1 for incident in incidents[-1:]]
    attempts = max(reached)
    known = Summary(run, checkpoints, incidents, attempts, damage, ending.reason(run, attempts))
    if run.path and run.is_link and not layout.RUN.fullmatch(run.name):
        run = LocalFolder(run.path.resolve())  # such as `current`, for the run that it leads to
    try:
        parent = runs.locate(run.path.parent if run.path else run.address.rpartition("/")[0])
        beside = runs.every(parent)
    # A reader may be let into one run's folder alone, and a bucket has no parent.
    except (OSError, ValueError):
        return known
    others = [other for other in beside if other != run]
    if beside and runs.newest(parent) == run:
        return replace(known, root=parent, others=others)
    # Only the newest run in a `dirpath` can be alive.
    return replace(known, others=others, alive=False)


def with_signs_of_life(known: Summary) -> Summary:
    root = known.root
    alive, renewed = lock.holder_of(root) if root else (known.alive, None)
    times = [renewed, known.saved_at, *(incident.time for incident in known.incidents[-1:])]
    times.append(_modified(known.run, layout.HISTORY))
    attempts = known.attempts
    if root and known.state == "open":
        times.append(_modified(root, layout.UNDER_WAY))
        with suppress(OSError):
            attempts = max([attempts, *(own.step for own in UnderWay(root).read()[-1:])])
    heard_at = max(filter(None, times), default=None)
    return replace(known, alive=alive, heard_at=heard_at, attempts=attempts)


def _modified(folder: Folder, name: str) -> float | None:
    with suppress(OSError):
        return (folder.path / name).stat().st_mtime if folder.path else None
    return None


def _listed(indices: list[int]) -> str:
    more = f" and {len(indices) - _SHOWN} more, in lastgood status --json" * (len(indices) > _SHOWN)
    return f"{sorted(indices[:_SHOWN])}{more}"
