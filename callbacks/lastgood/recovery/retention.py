"""Which checkpoints rotation keeps."""

from collections.abc import Sequence
from typing import NamedTuple

from lastgood.recovery.snapshots import CONFIRM_STEPS


class Ancestor(NamedTuple):
    """A checkpoint that the live state descends from."""

    number: int
    healthy_steps: int
    confirmed: bool = False


def confirm(lineage: Sequence[Ancestor], sound_steps: int) -> list[Ancestor]:
    """Marks the checkpoints that enough steps have followed with no doubt about the loss."""
    return [
        ancestor._replace(confirmed=True)
        if sound_steps - ancestor.healthy_steps >= CONFIRM_STEPS
        else ancestor
        for ancestor in lineage
    ]


def survivors(
    numbers: Sequence[int], lineage: Sequence[Ancestor], keep: int, way_back: Sequence[int] = ()
) -> set[int]:
    """At most `keep + 1` of the checkpoints `numbers`, which come newest first.

    Frequent saves would rotate every checkpoint away before it could be confirmed, so the one
    that is next in line for that also goes ahead of newer ones. So do those in `way_back`, which
    a rollback may go to.
    """
    present = [ancestor for ancestor in lineage if ancestor.number in numbers]
    confirmed = [ancestor for ancestor in present if ancestor.confirmed][-1:]
    confirmed_steps = confirmed[0].healthy_steps if confirmed else -1
    next_in_line = [ancestor for ancestor in present if ancestor.healthy_steps > confirmed_steps]
    protected = [ancestor.number for ancestor in confirmed + next_in_line[:1]]
    protected += [number for number in way_back if number in numbers]
    wanted = dict.fromkeys([*numbers[:1], *protected, *numbers[1:keep]])
    return set(list(wanted)[: keep + 1])
