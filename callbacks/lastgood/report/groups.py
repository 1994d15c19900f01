"""Incidents that share an origin, as one finding."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from lastgood.core.incident import Incident
from lastgood.report.text import counted, details

_SHOWN_STEPS = 8
_NOUNS = {"refuse_save": "refused save", "warn": "warning"}


@dataclass(frozen=True)
class Group:
    """`incidents` are oldest first."""

    incidents: list[Incident]

    @property
    def example(self) -> Incident:
        """The latest of those that had the gravest outcome."""
        return max(reversed(self.incidents), key=lambda i: (_gravity(i), bool(i.batch)))

    @property
    def title(self) -> str:
        example = self.example
        if origin := example.origin:
            bare = replace(example, origin=replace(origin, source=None, iteration=None))
            return details(bare)["origin"] or ""
        if example.action == "refuse_save":
            return "corrupt state offered for saving"
        if example.cause == "spike":
            return "finite trouble: a spike or a collapse"
        if example.cause == "rerun":
            return "a rerun of a step has left a trace"
        return "NaN or Inf, with no origin found"

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for incident in self.incidents for rank in incident.ranks})

    @property
    def steps(self) -> str:
        steps = [str(incident.step) for incident in self.incidents]
        if len(steps) > _SHOWN_STEPS:
            steps[_SHOWN_STEPS - 3 : -2] = ["..."]
        return f"step{'s' * (len(steps) > 1)} {', '.join(steps)}"

    def facts(self) -> dict[str, str]:
        """The example's details, but for its place and its source line."""
        example = self.example
        iteration = example.origin and example.origin.iteration
        facts = {
            "reason": f"at step {example.step}, {example.reason}" if example.reason else None,
            **details(replace(example, ranks=tuple(self.ranks))),
            "origin": None,
            "loop": None if iteration is None else f"iteration {iteration}",
        }
        return {label: fact for label, fact in facts.items() if fact}


def by_origin(incidents: Iterable[Incident]) -> list[Group]:
    """Those that halted the run come first, then those that rolled it back, then the commonest."""
    members: dict[Hashable, list[Incident]] = {}
    for incident in incidents:
        members.setdefault(_key(incident), []).append(incident)
    groups = map(Group, members.values())
    return sorted(groups, key=lambda group: (-_gravity(group.example), -len(group.incidents)))


def tally(incidents: Iterable[Incident]) -> str:
    counts = Counter(incident.action for incident in incidents)
    return ", ".join(counted(n, _NOUNS.get(action, action)) for action, n in counts.items())


def _key(incident: Incident) -> Hashable:
    if origin := incident.origin:
        return origin.phase, origin.op, origin.file, origin.line, origin.module, origin.site
    return incident.cause, incident.action == "refuse_save"


def _gravity(incident: Incident) -> int:
    return {"halt": 2, "rollback": 1}.get(incident.action, 0)
