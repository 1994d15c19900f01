"""The data set's samples that a run's diagnoses have blamed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lastgood.core.incident import Incident

_SHOWN = 200


class BadSample(NamedTuple):
    """A sample's index, and the steps that it has spoilt."""

    sample: int
    steps: list[int]


def blamed(incidents: Iterable[Incident]) -> list[BadSample]:
    """Those that have failed most often come first."""
    steps: dict[int, list[int]] = {}
    for incident in incidents:
        for index in set((incident.origin and incident.origin.samples) or ()):
            steps.setdefault(index, []).append(incident.step)
    return sorted(map(BadSample._make, steps.items()), key=lambda s: (-len(s.steps), s.sample))


def as_lists(samples: Sequence[BadSample]) -> dict[str, str]:
    """Their indices as Python lists, under a label for how often they have failed."""
    groups = {
        "keep failing": [bad.sample for bad in samples if len(bad.steps) > 1],
        "failed once": [bad.sample for bad in samples if len(bad.steps) == 1],
    }
    return {label: _listed(indices) for label, indices in groups.items() if indices}


def _listed(indices: list[int]) -> str:
    more = f" and {len(indices) - _SHOWN} more, in lastgood status --json" * (len(indices) > _SHOWN)
    return f"{sorted(indices[:_SHOWN])}{more}"
